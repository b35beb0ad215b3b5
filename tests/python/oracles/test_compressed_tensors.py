"""Checkpoints that compressed-tensors writes, beside transformers on the weights that it expands them to."""

import functools

import numpy as np
import pytest
import tercel
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils.helpers import calculate_qparams, generate_gparam

IDS = [5, 17, 3, 11, 42, 7, 7, 60]
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
SCHEMES = [
    "FP8",
    "FP8_DYNAMIC",
    "FP8_BLOCK",
    "MXFP8A16",
    "W8A8",
    "W8A16",
    "W4A16",
    "W4A16_ASYM",
    "W4AFP8",
    "NVFP4",
    "NVFP4A16",
    "MXFP4A16",
]


def observe(layer):
    """Sets the scales from the weight's extremes, as llm-compressor's plainest observer does."""
    weight, arguments = layer.weight.data, layer.quantization_scheme.weights
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    blocks = weight.view(rows, weight.shape[0] // rows, columns, -1)
    whole = None
    if hasattr(layer, "weight_global_scale"):
        whole = layer.weight_global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, whole)
    layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
    layer.weight_zero_point.data.copy_(zeros.view_as(layer.weight_zero_point))
    for name in "input_scale", "input_global_scale":  # uninitialized memory until calibration
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(1)


@pytest.mark.parametrize(
    ("name", "asymmetric"), [*((name, False) for name in SCHEMES), ("W8A8", True), ("W8A16", True)]
)
@torch.no_grad()
def test_a_preset_scheme(tmp_path, monkeypatch, name, asymmetric):
    scheme = preset_name_to_scheme(name, ["Linear"])
    scheme.weights.symmetric &= not asymmetric
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=1, vocab_size=64, initializer_range=0.1)
    model, expanded = transformers.LlamaForCausalLM(config), transformers.LlamaForCausalLM(config)
    apply_quantization_config(model, QuantizationConfig(config_groups={"a": scheme}, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            observe(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    # By default it rounds expanded FP4 weights to bfloat16.
    unpack = functools.partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
    monkeypatch.setattr(nvfp4, "unpack_fp4_from_uint8", unpack)
    compressor.decompress_model(model)
    assert not expanded.load_state_dict(model.state_dict(), strict=False).missing_keys
    llm = tercel.LLM(tmp_path, "cpu", "float32", cache_size="1MiB", quantize_activations=False)
    assert np.abs(llm.logits(IDS) - expanded(torch.tensor([IDS])).logits[0].numpy()).max() < 1e-4
