"""`tercel explain`, beside sizes that others have counted."""

import json
import math

import pytest
import tiny_families
from conftest import ROOT
from tercel import _native
from test_cli import tercel

MODELS = tiny_families.saved()


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "granite", "llama", "modernbert", "olmo3", "phi3-long"])
def test_it_counts_the_parameters_that_transformers_saved(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[name]["config"]))
    expected = sum(map(math.prod, MODELS[name]["shapes"].values()))
    assert _native.explain(tmp_path, None)["parameters"] == expected


def test_an_int4_decoder():
    result = tercel("explain", ROOT / "examples/qwen2-7b-gptq-int4")
    assert result.stdout.splitlines() == [
        "Tercel runs this qwen2 model, to generate text.",
        "Weights   5.5 GB with its layers in int4, for 7,615,616,512 parameters",  # as Qwen2-7B's card says
        "Context   32,768 tokens",
        "KV cache  57.3 kB for a token in 16 bits, in 28 layers",  # 28 * 2 * 4 * 128 * 2 bytes
        "          1.9 GB for a sequence that fills the context",
    ]


def test_sliding_layers_take_under_a_quarter_of_a_full_cache(golden):
    result = tercel("explain", golden / "configs/gemma-3-27b-it", "--max-context=32768", "--json")
    facts = json.loads(result.stdout)
    assert (facts["sliding_layers"], facts["window"], facts["token_bytes"]) == (
        52,
        1024,
        62 * 2 * 16 * 128 * 2,
    )
    assert facts["sequence_bytes"] <= 32768 * facts["token_bytes"] / 4


def test_it_says_why_a_model_does_not_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["llama"]["config"] | {"is_causal": False}))
    result = tercel("explain", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "is_causal" in result.stderr
