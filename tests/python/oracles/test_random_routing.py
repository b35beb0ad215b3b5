"""Random weights stand in for a mixture of experts in benchmarks, so their routing must be even."""

import json

import torch
import transformers
from conftest import ROOT
from tercel import random_checkpoint

NARROW = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "moe_intermediate_size": 4}


@torch.no_grad()
def test_tokens_choose_as_many_experts_as_chance_would():
    """By chance, 16 tokens that each choose 8 of 128 experts touch 82 of them, and 64 tokens touch 126."""
    config = json.loads((ROOT / "examples/qwen3-30b-a3b-gptq-int4/config.json").read_text())
    del config["quantization_config"]
    with random_checkpoint.of(config | NARROW | {"vocab_size": 9000, "num_hidden_layers": 12}) as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.randint(9000, (1, 256), generator=torch.Generator().manual_seed(0))
    chosen = model(ids, output_router_logits=True).router_logits[-1].topk(8).indices
    for tokens, expected in (16, 82), (64, 126):
        touched = [len(run.unique()) for run in chosen.split(tokens)]
        assert 0.93 < sum(touched) / len(touched) / expected < 1.05
