"""What only the CPU back end does."""

import os
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
import tercel
from conftest import is_available

pytestmark = pytest.mark.skipif(not is_available("cpu"), reason="this build has no CPU back end")

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def test_quantized_activations_move_perplexity_by_under_one_percent(real_model):
    def perplexity(quantize_activations):
        llm = tercel.LLM(real_model(), "cpu", quantize="int4", quantize_activations=quantize_activations)
        ids = llm.tokenize(topics["compound"])[:2048]
        logits = llm.logits(ids[:-1])
        chosen = logits[np.arange(len(logits)), ids[1:]]
        return np.exp(np.mean(np.log(np.exp(logits, out=logits).sum(1)) - chosen))

    assert 0 < abs(perplexity(True) / perplexity(False) - 1) < 0.01


@pytest.mark.parametrize("quantize_activations", [True, False])
def test_chunks_and_threads_change_no_bit(make_tiny, quantize_activations):
    folder = make_tiny(quantization_config=GPTQ, max_position_embeddings=256)
    ids = [7 * i % 50 for i in range(200)]
    options = {"quantize_activations": quantize_activations, "max_batch": 1, "cache_size": "4MiB"}
    first, *others = (
        tercel.LLM(folder, "cpu", step_tokens=tokens, threads=threads, **options).logits(ids)
        for tokens, threads in [(256, 2), (1, 1), (37, 3)]
    )
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize("tied", [True, False])
def test_int4_all_rounds_the_output_layer_too(make_tiny, tied):
    folder = make_tiny(tie_word_embeddings=tied)
    layers, everything = (tercel.LLM(folder, "cpu", quantize=form) for form in ("int4", "int4-all"))
    assert everything._model.weight_bytes < layers._model.weight_bytes
    expected = layers.logits([1, 2, 3])
    assert 0 < np.linalg.norm(everything.logits([1, 2, 3]) - expected) < 0.15 * np.linalg.norm(expected)


def test_instructions_can_be_left_out():
    def open_without(names):
        code = "from tercel import _native; print(_native.open_backend('cpu').info.description)"
        environment = os.environ | {"TERCEL_CPU_WITHOUT": names}
        return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)

    description = open_without("avx512,dot").stdout
    assert " x " in description
    assert "512" not in description.split(" x ")[1]
    assert "with" not in description
    assert "names 'avx2': expected avx512 or dot" in open_without("avx2").stderr
