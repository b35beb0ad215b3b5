"""Fused experts as transformers saves them, and gpt-oss's MXFP4 as it expands it."""

import numpy as np
import pytest
import tercel
import tiny_families
import torch
import transformers
from checkpoints import change_config, change_tensors, tensors_in
from tiny_families import IDS
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@torch.no_grad()
def check(folder, model):
    llm = tercel.LLM(folder, "cpu", "float32", cache_size="1MiB", quantize_activations=False)
    assert np.abs(llm.logits(IDS) - model(torch.tensor([IDS])).logits[0].numpy()).max() < 1e-4


@pytest.mark.parametrize("family", ["glm4-moe", "mixtral", "qwen2-moe", "qwen3-moe"])
def test_experts_saved_as_transformers_holds_them(tmp_path, family):
    model = load(tiny_families.write_checkpoint(tmp_path, **tiny_families.saved()[family]))
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors_in(tmp_path / "fused")
    check(tmp_path / "fused", model)


def test_mxfp4(tmp_path):
    folder = tiny_families.write_checkpoint(tmp_path, **tiny_families.saved()["gpt-oss"])
    rng = np.random.default_rng(0)
    packed, expanded = {}, {}
    for name, weight in tensors_in(folder).items():
        if weight.ndim == 3:
            experts, inputs, outputs = weight.shape
            blocks = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
            scales = rng.integers(121, 124, blocks.shape[:3], np.uint8)
            packed |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            expanded[name] = convert_moe_packed_tensors(*map(torch.tensor, (blocks, scales))).float().numpy()
    change_tensors(folder, expanded)
    model = load(folder)
    change_tensors(folder, packed)
    change_config(folder, {"quantization_config": {"quant_method": "mxfp4"}})
    check(folder, model)
