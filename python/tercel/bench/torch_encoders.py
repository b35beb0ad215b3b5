"""What `tercel bench encode` compares with, in PyTorch: unfused attention, and lean models."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

HEADS = 12
HEAD_SIZE = 64

Tensor = Any
Pair = tuple[Tensor, Tensor]  # a weight and a bias


def unfused_attention(batch: int, length: int, *, causal: bool) -> Callable[[object, object], None]:
    """Two batched products, around a softmax that reads and writes the scores once, mask and all."""

    def attend(qkv: object, output: object) -> None:
        heads = torch.from_dlpack(qkv).view(batch, length, 3, HEADS, HEAD_SIZE).permute(2, 0, 3, 1, 4)
        queries, keys, values = heads.reshape(3, -1, length, HEAD_SIZE)
        scores = torch.bmm(queries, keys.mT)
        torch._dynamo.mark_dynamic(scores, 0)
        weights = (_compiled(_softmax) if scores.is_cuda else _softmax)(scores, causal)
        attended = torch.bmm(weights, values).view(batch, HEADS, length, HEAD_SIZE)
        torch.from_dlpack(output).view(batch, length, HEADS, HEAD_SIZE).copy_(attended.transpose(1, 2))

    return attend


def _softmax(scores: Tensor, causal: bool) -> Tensor:
    scaled = scores.float() * HEAD_SIZE**-0.5
    if causal:
        places = torch.arange(scores.shape[-1], device=scores.device)
        scaled = scaled.masked_fill(places > places[:, None], -torch.inf)
    return scaled.softmax(-1).to(scores.dtype)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    torch._dynamo.config.cache_size_limit = 64  # one for each shape
    return torch.compile(function, dynamic=False)


class Lean:
    """A model written for speed: one QKV product, cuDNN's attention, no mask, and a padded vocabulary.

    Every layer has the same code, so only one is compiled. Its end is never a place where kernels could fuse.
    """

    def __init__(self, folder: Path, device: str, dtype: str) -> None:
        self._tensors = {
            name: tensor.to(device, getattr(torch, dtype))
            for name, tensor in _read(folder / "model.safetensors").items()
        }
        self._prepare = _compiled if device != "cpu" else lambda function: function
        self._is_bert = any(name.startswith("bert.") for name in self._tensors)
        count = sum(name.endswith(("intermediate.dense.bias", "c_fc.bias")) for name in self._tensors)
        self._layers = [
            self._bert_layer(i) if self._is_bert else self._gpt2_layer(i, count) for i in range(count)
        ]
        if not self._is_bert:
            table = self._tensors["transformer.wte.weight"]
            self._head = functional.pad(table, (0, 0, 0, -len(table) % 64))

    def __call__(self, ids: Tensor) -> Tensor:
        """BERT's last hidden states, or GPT-2's logits."""
        backend = (
            SDPBackend.CUDNN_ATTENTION if ids.is_cuda and torch.version.cuda else SDPBackend.FLASH_ATTENTION
        )
        with torch.no_grad(), sdpa_kernel(backend):
            if self._is_bert:
                tables = [
                    self._tensors[f"bert.embeddings.{kind}_embeddings.weight"]
                    for kind in ("word", "position", "token_type")
                ]
                x = self._prepare(_bert_embed)(ids, *tables, self._pair("bert.embeddings.LayerNorm"))
                for layer in self._layers:
                    x = self._prepare(_bert_layer)(x, *layer)
                return x
            tables = [self._tensors[f"transformer.{kind}.weight"] for kind in ("wte", "wpe")]
            x, normed = self._prepare(_gpt2_embed)(ids, *tables, self._pair("transformer.h.0.ln_1"))
            for layer in self._layers:
                x, normed = self._prepare(_gpt2_layer)(x, normed, *layer)
            return functional.linear(normed, self._head)

    def _pair(self, name: str) -> Pair:
        return self._tensors[f"{name}.weight"], self._tensors[f"{name}.bias"]

    def _bert_layer(self, index: int) -> list[Pair]:
        start = f"bert.encoder.layer.{index}."
        weights, biases = zip(
            *(self._pair(f"{start}attention.self.{part}") for part in ("query", "key", "value")), strict=True
        )
        rest = [
            "attention.output.dense",
            "attention.output.LayerNorm",
            "intermediate.dense",
            "output.dense",
            "output.LayerNorm",
        ]
        return [(torch.cat(weights), torch.cat(biases)), *(self._pair(start + name) for name in rest)]

    def _gpt2_layer(self, index: int, count: int) -> list[Pair]:
        names = [
            f"h.{index}.{name}" for name in ("attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
        ]
        names.append(f"h.{index + 1}.ln_1" if index + 1 < count else "ln_f")
        pairs = (self._pair(f"transformer.{name}") for name in names)
        return [(weight.t().contiguous(), bias) for weight, bias in pairs]


def _norm(x: Tensor, norm: Pair, epsilon: float) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], *norm, epsilon)


def _attend(x: Tensor, qkv: Pair, output: Pair, *, causal: bool) -> Tensor:
    heads = functional.linear(x, *qkv).unflatten(-1, (3, HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(*heads.unbind(), is_causal=causal)
    return functional.linear(attended.transpose(1, 2).flatten(2), *output)


def _bert_embed(ids: Tensor, words: Tensor, positions: Tensor, types: Tensor, norm: Pair) -> Tensor:
    return _norm(words[ids] + positions[: ids.shape[1]] + types[0], norm, 1e-12)


def _bert_layer(
    x: Tensor, qkv: Pair, output: Pair, norm: Pair, up: Pair, down: Pair, last_norm: Pair
) -> Tensor:
    x = _norm(x + _attend(x, qkv, output, causal=False), norm, 1e-12)
    return _norm(x + functional.linear(functional.gelu(functional.linear(x, *up)), *down), last_norm, 1e-12)


def _gpt2_embed(ids: Tensor, words: Tensor, positions: Tensor, norm: Pair) -> Pair:
    x = words[ids] + positions[: ids.shape[1]]
    return x, _norm(x, norm, 1e-5)


def _gpt2_layer(
    x: Tensor, normed: Tensor, qkv: Pair, output: Pair, norm: Pair, up: Pair, down: Pair, next_norm: Pair
) -> Pair:
    x = x + _attend(normed, qkv, output, causal=True)
    x = x + functional.linear(
        functional.gelu(functional.linear(_norm(x, norm, 1e-5), *up), approximate="tanh"), *down
    )
    return x, _norm(x, next_norm, 1e-5)


def _read(path: Path) -> dict[str, Tensor]:
    """The float16 tensors of a file that the benchmark has just written."""
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    values = torch.frombuffer(data, dtype=torch.float16, offset=start)
    return {
        name: values[entry["data_offsets"][0] // 2 : entry["data_offsets"][1] // 2].view(entry["shape"])
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }
