"""The commands whose results are compared with PyTorch's."""

import json

import pytest
import torch
import transformers
from test_cli import tercel
from test_quantize import PROSE


def test_perplexity_is_that_of_transformers(real_model, tmp_path):
    (tmp_path / "text").write_text(PROSE, encoding="utf-8-sig")
    result = tercel(
        "perplexity", real_model(), tmp_path / "text", "--context", 64, "--max-tokens", 192, "--device", "cpu"
    )
    ids = (
        transformers.AutoTokenizer.from_pretrained(real_model())(PROSE, return_tensors="pt")
        .input_ids[0, :192]
        .view(3, 64)
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model(), dtype=torch.float32)
    with torch.no_grad():
        assert float(result.stdout) == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-3)


def test_the_benchmark_checks_its_peers_and_times_them():
    result = tercel("bench", "encode", "--batch=1", "--length=8", "--json")
    assert result.returncode == 0, result.stderr
    bert, gpt2 = json.loads(result.stdout)["rows"]
    assert bert["gain over unfused"] == bert["unfused"] / bert["Tercel"]
    assert gpt2["lean PyTorch"] > 0
