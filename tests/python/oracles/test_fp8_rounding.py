"""FP8 activations and an FP8 KV cache give the logits of transformers, once it rounds alike.

A 16-bit error can tip a value over to the next FP8 code, and each later layer magnifies that. So a GPU's
error is judged beside that of transformers in float16, and beside the effect of the rounding itself.
"""

import numpy as np
import pytest
import tercel
import torch
import transformers
from checkpoints import change_tensors
from tercel import _native
from test_formats import FORMATS, FP8, convert, eight_bits
from transformers.integrations.sdpa_attention import sdpa_attention_forward

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 384, "num_key_value_heads": 2}
IDS = list(range(3, 120, 2))
STATIC, KEYS, VALUES = 1 / 64, 1 / 32, 3 / 256


def in_fp8(values, scale):
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def by_runs(values, size):
    runs = values.unflatten(-1, (-1, size))
    return in_fp8(runs, runs.abs().amax(-1, keepdim=True) / 448).flatten(-2)


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([IDS])).logits[0].float().numpy()


def distance(one, other):
    return np.sqrt(np.mean((one - other) ** 2))


@pytest.mark.parametrize(
    ("stored", "rounding"),
    [
        (FORMATS["modelopt-channels"], lambda x: by_runs(x, x.shape[-1])),
        (FORMATS["blocks"], lambda x: by_runs(x, 128)),
        (
            (
                FORMATS["mistral"][0],
                eight_bits(FP8, "weight_scale", shape=np.squeeze, input_scale=np.array(STATIC, np.float32)),
            ),
            lambda x: in_fp8(x, STATIC),
        ),
    ],
    ids=["token", "group", "static"],
)
@pytest.mark.parametrize("layers", [1, 2])
def test_activations(make_tiny, tmp_path, cuda, stored, rounding, layers):
    if not _native.open_backend("cuda").info.has_fp8:
        pytest.skip("the GPU has no FP8 tensor cores")
    source = make_tiny(**SIZES, num_hidden_layers=layers)
    folder = convert(source, tmp_path / "fp8", *stored)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    unrounded = logits_of(model)
    # What follows the last layer's attention is computed as a decode step is.
    for layer in [each for each in model.model.layers.modules() if isinstance(each, torch.nn.Linear)][:-4]:
        layer.register_forward_pre_hook(lambda _, inputs: rounding(inputs[0].float()).to(inputs[0]))
    actual = tercel.LLM(folder, "cuda", "float16", cache_size="1MiB").logits(IDS)
    expected, in_float16 = logits_of(model), logits_of(model.half())
    assert distance(actual, expected) < min(2 * distance(in_float16, expected), distance(actual, unrounded))
    assert layers > 1 or distance(actual, expected) < 0.3 * distance(unrounded, expected)


def test_the_cache(make_tiny, tmp_path, device):
    def attend(module, queries, keys, values, mask, **options):
        return sdpa_attention_forward(
            module, queries, in_fp8(keys, KEYS), in_fp8(values, VALUES), mask, **options
        )

    source = make_tiny(**SIZES)
    scales = {"k_scale": np.array(KEYS, np.float32), "v_scale": np.array(VALUES, np.float32)}
    change_tensors(
        source, {f"model.layers.{i}.self_attn.{name}": scales[name] for i in (0, 1) for name in scales}
    )
    folder = convert(source, tmp_path / "fp8", *FORMATS["modelopt-channels"])
    transformers.AttentionInterface.register("fp8_cache", attend)
    unrounded, expected = (
        logits_of(
            transformers.AutoModelForCausalLM.from_pretrained(
                source, dtype=torch.float32, attn_implementation=name
            )
        )
        for name in ("sdpa", "fp8_cache")
    )
    dtype, share = ("float32", 0.02) if device == "cpu" else ("float16", 0.5)
    llm = tercel.LLM(folder, device, dtype, cache_size="1MiB", cache_dtype="fp8", quantize_activations=False)
    assert distance(llm.logits(IDS), expected) < share * distance(unrounded, expected)
