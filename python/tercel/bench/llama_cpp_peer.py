"""Generation by llama.cpp on a CPU, with its own benchmark, from the same file or one of the same shape."""

import json
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tercel.bench.timing import has
from tercel.errors import Error
from tercel.hub.files import read_json

PROGRAMS = ["llama-batched-bench", "llama-quantize"]


class LlamaCppPeer:
    """It is timed without sampling, and with whichever attention is faster."""

    @staticmethod
    def can_run(model: Path, quantization: str) -> bool:
        if not all(map(shutil.which, PROGRAMS)) or not has("gguf"):
            return False
        return model.is_file() or (
            quantization == "int4" and read_json(model / "config.json")["model_type"] in ("llama", "qwen2")
        )

    def __init__(self, model: Path, scratch: Path, threads: int) -> None:
        """A folder's place is taken by an ordinary Q4_0 file with random weights."""
        import gguf

        self.name = "llama.cpp" if model.is_file() else "llama.cpp, Q4_0"
        self._file = model if model.is_file() else scratch / "q4_0.gguf"
        self._threads = threads
        if not model.is_file():
            _write(read_json(model / "config.json"), dense := scratch / "f16.gguf")
            _call("llama-quantize", dense, self._file, "Q4_0", threads)
            dense.unlink()
        sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(self._file).tensors}
        if "output.weight" in sizes:
            del sizes["token_embd.weight"]
        self.weight_bytes = sum(sizes.values())

    def time(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        streams, context = len(prompts), len(prompts[0])
        options = {"-m": self._file, "-t": self._threads, "-c": streams * (context + tokens + 256), "-ngl": 0}
        options |= {"-npl": streams, "-npp": context, "-ntg": tokens, "--output-format": "jsonl"}
        words = [word for pair in options.items() for word in pair]
        results = [
            json.loads(line)
            for flash in ("on", "off")
            for line in _call("llama-batched-bench", *words, "-fa", flash).splitlines()
            if line.startswith("{")
        ]
        return max(each["speed_pp"] for each in results), max(each["speed_tg"] for each in results)


def _call(*words: object) -> str:
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode < 0:  # what it last wrote is then beside the point
        raise Error(f"{words[0]} was ended by a signal: {signal.strsignal(-done.returncode)}")
    if done.returncode > 0:
        raise Error(f"{words[0]} failed: {done.stderr[-400:].strip()}")
    return done.stdout


def _write(config: dict[str, Any], path: Path) -> None:
    import gguf

    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    noise = (0.02 * np.random.default_rng(0).standard_normal(1_000_003)).astype(np.float16)
    for name, shape in _tensors(config, heads * head_size, kv_heads * head_size):
        writer.add_tensor(name, np.resize(noise, shape) if len(shape) == 2 else np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(config: dict[str, Any], queries: int, keys: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    for name in ["token_embd"] if config.get("tie_word_embeddings") else ["token_embd", "output"]:
        yield f"{name}.weight", (config["vocab_size"], width)
    yield "output_norm.weight", (width,)
    shapes: dict[str, tuple[int, ...]] = {"attn_norm": (width,), "ffn_norm": (width,)}
    shapes |= {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    shapes |= {"attn_output": (width, queries), "ffn_down": (width, hidden)}
    shapes |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width)}
    for layer in range(config["num_hidden_layers"]):
        for name, shape in shapes.items():
            yield f"blk.{layer}.{name}.weight", shape
            if config["model_type"] == "qwen2" and name in ("attn_q", "attn_k", "attn_v"):
                yield f"blk.{layer}.{name}.bias", shape[:1]
