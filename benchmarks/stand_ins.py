"""Writes random weights in the forms that `--random` cannot: `gguf`, `experts` and `adapters`."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import save_file
from tercel import random_checkpoint

from benchmarks.results import ROOT
from benchmarks.steps import ADAPTERS, EXPERTS_GGUF, GGUF

_RANK = 16
_EXPERT_LAYERS = 8
_random = np.random.default_rng(0)

Config = dict[str, Any]


def write_gguf(config: Config, path: Path) -> None:
    """A Qwen2 or Qwen3-MoE in llama.cpp's Q4_K_M: Q6_K for the output, and V and down in half the layers."""
    layers, width, vocabulary = (config[key] for key in ("num_hidden_layers", "hidden_size", "vocab_size"))
    path.parent.mkdir(parents=True, exist_ok=True)
    experts = config.get("num_experts")
    writer = gguf.GGUFWriter(path, config["model_type"].replace("_", ""))
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if experts:
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(random_checkpoint.distinct_pieces(vocabulary))
    writer.add_token_merges(["a b"])

    def add_matrix(name: str, kind: Type, outputs: int, inputs: int) -> None:
        if experts and ".ffn_" in name:
            blocks = _blocks(kind, experts * outputs, inputs).reshape(experts, outputs, -1)
            writer.add_tensor(f"{name}_exps.weight", blocks, raw_dtype=kind)
        else:
            writer.add_tensor(f"{name}.weight", _blocks(kind, outputs, inputs), raw_dtype=kind)

    # Unless its embedding outweighs what the layers add, each token of a sequence chooses the same experts.
    embedding = _blocks(Type.Q4_K, vocabulary, width, gain=np.sqrt(layers * width) if experts else 1)
    writer.add_tensor("token_embd.weight", embedding, raw_dtype=Type.Q4_K)
    add_matrix("output", Type.Q6_K, vocabulary, width)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in range(layers):
        is_finer = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        for name, (_, outputs, inputs) in _projections(config).items():
            kind = Type.Q6_K if is_finer and name in ("attn_v", "ffn_down") else Type.Q4_K
            add_matrix(f"blk.{layer}.{name}", kind, outputs, inputs)
            if not experts and name in ("attn_q", "attn_k", "attn_v"):
                writer.add_tensor(f"blk.{layer}.{name}.bias", np.zeros(outputs, np.float32))
        for name in "attn_norm", "ffn_norm":
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
        if experts:
            router = _random.standard_normal((experts, width), np.float32) / np.float32(np.sqrt(width))
            writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
            for name in "attn_q_norm", "attn_k_norm":
                writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(config["head_dim"], np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_adapter(config: Config, folder: Path) -> None:
    """It changes all seven projections of every layer."""
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for module, outputs, inputs in _projections(config).values():
            for part, shape in ("A", (_RANK, inputs)), ("B", (outputs, _RANK)):
                values = (_random.random(shape, np.float32) - 0.5) / np.sqrt(shape[1])
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{part}.weight"
                tensors[name] = values.astype(np.float16)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": _RANK, "lora_alpha": _RANK}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def _projections(config: Config) -> dict[str, tuple[str, int, int]]:
    """Each one's name in transformers, its outputs and its inputs, by its name in GGUF."""
    width, hidden = config["hidden_size"], config.get("moe_intermediate_size", config["intermediate_size"])
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    return {
        "attn_q": ("self_attn.q_proj", queries, width),
        "attn_k": ("self_attn.k_proj", keys, width),
        "attn_v": ("self_attn.v_proj", keys, width),
        "attn_output": ("self_attn.o_proj", width, queries),
        "ffn_gate": ("mlp.gate_proj", hidden, width),
        "ffn_up": ("mlp.up_proj", hidden, width),
        "ffn_down": ("mlp.down_proj", width, hidden),
    }


def _blocks(kind: Type, outputs: int, inputs: int, gain: float = 1) -> Any:
    """Random codes, with scales that make a product's outputs about `gain` times as large as its inputs."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = _random.integers(0, 256, (10_007, size), np.uint8)
    if kind == Type.Q4_K:  # the scale, and that of the offsets, which centres the weights
        blocks[:, :4] = (
            (np.array([1, 7.5]) * gain / (260 * np.sqrt(inputs))).astype(np.float16).view(np.uint8)
        )
    else:
        blocks[:, -2:] = (np.array([gain]) / (1370 * np.sqrt(inputs))).astype(np.float16).view(np.uint8)
    return blocks[_random.integers(0, len(blocks), (outputs, inputs // weights))].reshape(outputs, -1)


def main(kinds: list[str]) -> None:
    config, mixture = (
        json.loads((ROOT / "examples" / name / "config.json").read_text())
        for name in ("qwen2-7b", "qwen3-30b-a3b-gptq-int4")
    )
    mixture["num_hidden_layers"] = _EXPERT_LAYERS
    for kind, shapes, file in ("gguf", config, GGUF), ("experts", mixture, EXPERTS_GGUF):
        if kind in kinds and not (ROOT / file).exists():
            write_gguf(shapes, ROOT / f"{file}.part")
            (ROOT / f"{file}.part").rename(ROOT / file)
    for folder in ADAPTERS.values() if "adapters" in kinds else []:
        if not (ROOT / folder / "adapter_config.json").exists():
            write_adapter(config, ROOT / folder)


if __name__ == "__main__":
    main(sys.argv[1:])
