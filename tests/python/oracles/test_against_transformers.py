"""Tercel's results beside those of transformers, on the same files."""

import json

import numpy as np
import pytest
import store_families
import tercel
import tiny_families
import torch
import transformers
from conftest import EMULATORS, ROOT
from tercel import _native
from tercel.cli.models import DEFAULT_MODEL

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Once upon a time, in a village by the sea, there lived",
    "1, 1, 2, 3, 5, 8,",
    "Les châteaux de la Loire — 你好, world! 🦅 " * 6,
]

SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 112,
    "intermediate_size": 100,
    "num_attention_heads": 7,
    "vocab_size": 203,
}
GQA = SHAPE | {"num_key_value_heads": 1, "max_position_embeddings": 128}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


FAMILIES = {
    "qwen2": ("qwen2", GQA),
    "qwen2.5-tied": ("qwen2", GQA | {"tie_word_embeddings": True}),
    "qwen2-windowed": (
        "qwen2",
        GQA | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", GQA | {"head_dim": 24}),
    "llama-biased": ("llama", SHAPE | {"attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("llama", GQA | rope("linear")),
    "llama3": (
        "llama",
        GQA | rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "llama-yarn": ("llama", GQA | rope("yarn", original_max_position_embeddings=32)),
    "mistral": ("mistral", GQA | {"sliding_window": 11}),
    "gpt2": (
        "gpt2",
        {"n_layer": 2, "n_embd": 48, "n_head": 3, "vocab_size": 203, "scale_attn_by_inverse_layer_idx": True},
    ),
}


def random_model(family, settings):
    """Its own initial weights are too tame: biases are 0, norms are 1, and attention is almost even."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    for name, weight in model.named_parameters():
        is_norm = weight.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(weight, mean=float(is_norm), std=0.12)
    return model.eval()


@torch.no_grad()
def logits_of(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0].float().cpu().numpy()


def largest_error(actual, expected):
    assert actual.shape == expected.shape
    assert np.isfinite(actual).all()
    return np.abs(actual - expected).max()


def expanded(folder, device="cpu"):
    """A GPTQ checkpoint as a dense float32 model, by the format's own arithmetic."""
    from safetensors.torch import load_file

    def nibbles(words, axis):
        return torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], axis + 1).flatten(
            axis, axis + 1
        )

    tensors = load_file(folder / "model.safetensors", device=device)
    for layer in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
        codes, zeros, scales, groups = (
            tensors.pop(layer + part) for part in ("qweight", "qzeros", "scales", "g_idx")
        )
        tensors[layer + "weight"] = (
            (nibbles(codes, 0) - nibbles(zeros, 1)[groups] - 1) * scales.float()[groups]
        ).T
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.load_state_dict(tensors)
    return model.eval()


def in_float16(model):
    """Unlike `half`, this leaves the rotary frequencies in float32, as loading in float16 does."""
    for weight in model.parameters():
        weight.data = weight.data.half()
    return model


@pytest.mark.parametrize("name", [DEFAULT_MODEL, "distilbert/distilgpt2"])
def test_real_models_give_the_same_logits_and_greedy_tokens(real_model, name):
    folder = real_model(name)
    ours = tercel.LLM(folder, device="cpu", dtype="float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for prompt, answer in zip(
        PROMPTS, ours.generate(PROMPTS, max_tokens=64, temperature=0, ignore_eos=True), strict=True
    ):
        ids = tokenizer(prompt).input_ids
        assert ours.tokenize(prompt) == ids
        whole = theirs.generate(torch.tensor([ids]), max_new_tokens=64, do_sample=False, eos_token_id=None)[
            0
        ].tolist()
        assert len(answer.token_ids) == 64
        assert ids + answer.token_ids == whole
        assert answer.text == tokenizer.decode(
            answer.token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert largest_error(ours.logits(whole), logits_of(theirs, whole)) < 2e-3


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_gives_the_same_logits(tmp_path, device, name):
    model = random_model(*FAMILIES[name])
    model.save_pretrained(tmp_path)
    ids = np.random.default_rng(0).integers(203, size=100).tolist()
    expected = logits_of(model, ids)
    allowed = 1e-4 if device == "cpu" else 2 * largest_error(logits_of(in_float16(model), ids), expected)
    for step_tokens in (1, 128):
        ours = tercel.LLM(tmp_path, device, cache_size="16MiB", step_tokens=step_tokens)
        assert largest_error(ours.logits(ids), expected) < allowed


@pytest.mark.parametrize("name", store_families.MODELS)
def test_the_stored_outputs_are_those_of_transformers(name):
    outputs = store_families.outputs_of(tiny_families.saved()[name])
    assert largest_error(outputs, np.load(tiny_families.OUTPUTS)[name]) < 1e-4


def check_bfloat16(folder, name, device, torch_device):
    saved, stored = tiny_families.saved()[name], np.load(tiny_families.OUTPUTS)
    end = stored.get(f"{name}, first tie")
    assert end is None or end >= 12
    theirs = store_families.outputs_of(saved, torch.bfloat16, torch_device)
    ours = tiny_families.outputs_of(
        tiny_families.write_checkpoint(folder, **saved), saved, device, "bfloat16"
    )
    expected = stored[name][:end]
    assert largest_error(ours[:end], expected) <= 2 * largest_error(theirs[:end], expected)


@pytest.mark.parametrize("name", store_families.MODELS)
def test_a_family_in_bfloat16_has_at_most_twice_the_error_of_transformers(cuda, tmp_path, name):
    check_bfloat16(tmp_path, name, "cuda", "cuda")


@pytest.mark.parametrize("name", ["glm4-moe", "gpt-oss", "mixtral", "qwen2-moe", "qwen3-moe"])
@pytest.mark.parametrize("emulator", EMULATORS[:1])
def test_so_has_a_mixture_on_an_emulated_gpu(tmp_path, name, emulator):
    check_bfloat16(tmp_path, name, emulator, "cpu")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_reads_shards_of_sixteen_bit_weights(tmp_path, dtype):
    random_model(*FAMILIES["qwen2"]).to(getattr(torch, dtype)).save_pretrained(
        tmp_path, max_shard_size="100KB"
    )
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    expected = logits_of(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), [5, 6, 7]
    )
    assert largest_error(tercel.LLM(tmp_path, "reference", "float32").logits([5, 6, 7]), expected) < 1e-4


def test_reads_the_old_spelling_of_rotary_scaling(tmp_path):
    model = random_model(*FAMILIES["llama-linear"])
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("rope_parameters")
    config |= {
        "rope_theta": 500.0,
        "rope_scaling": {"type": "linear", "factor": 4},
        "torch_dtype": config.pop("dtype"),
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    ids = list(range(50))
    assert largest_error(tercel.LLM(tmp_path, "reference").logits(ids), logits_of(model, ids)) < 1e-4


def test_gptq_gives_the_logits_of_its_expanded_weights(make_tiny, device):
    folder = make_tiny(quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    ids = list(range(40))
    model = expanded(folder)
    expected = logits_of(model, ids)
    allowed = 1e-4 if device == "cpu" else 2 * largest_error(logits_of(in_float16(model), ids), expected)
    ours = tercel.LLM(folder, device, quantize_activations=False, cache_size="16MiB")
    assert largest_error(ours.logits(ids), expected) < allowed


def test_four_layers_of_qwen2_7b_are_as_close_to_float32_as_float16_is(cuda, tmp_path):
    config = json.loads((ROOT / "examples/qwen2-7b-gptq-int4/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    _native.write_random_weights(tmp_path, 0)
    ids = np.random.default_rng(0).integers(config["vocab_size"], size=300).tolist()
    model = expanded(tmp_path, "cuda")
    expected = logits_of(model, ids)
    theirs = largest_error(logits_of(in_float16(model), ids), expected)
    for step_tokens in (1, 7, 24, 64, 300):  # each has its own kernels
        llm = tercel.LLM(tmp_path, "cuda", cache_size="64MiB", step_tokens=step_tokens, max_batch=300)
        ours = largest_error(llm.logits(ids), expected)
        print(f"steps of {step_tokens}: the largest error is {ours:.4f}, and that of float16 is {theirs:.4f}")
        assert ours < 2 * theirs
        few = ids[: min(step_tokens, 70)]
        first = llm.logits(few)
        assert all(np.array_equal(llm.logits(few), first) for _ in range(100))
