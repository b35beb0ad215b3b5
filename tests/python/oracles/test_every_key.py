"""Each key of a tiny model's configs, changed in turn: Tercel does as transformers does, or names the key."""

import dataclasses
import json
import random
import warnings

import numpy as np
import pytest
import tercel
import torch
import transformers

IDS = random.Random(0).choices(range(3, 50), k=12)
ABSENT = object()

SHAPE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 48,
}
ENCODER = SHAPE | {"intermediate_size": 24}
LLAMA = ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
QWEN = LLAMA | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1, 1, 1], "long_factor": [1, 2, 3, 4]}
TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
MIXED = LLAMA | TOKENS | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
DECODERS = {
    "gemma2": MIXED,
    "gemma3_text": MIXED,
    "granite": LLAMA,
    "ministral3": LLAMA | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "ministral3+unscaled": LLAMA
    | {
        "rope_parameters": {
            "rope_type": "default",
            "llama_4_scaling_beta": 0.5,
            "original_max_position_embeddings": 4,
        }
    },
    "olmo3+yarn": MIXED | {"rope_scaling": YARN},
    "phi3+longrope": LLAMA | TOKENS | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 4},
    "olmo2": LLAMA | TOKENS,
    "olmo3": MIXED,
    "phi3": LLAMA | TOKENS,
    "smollm3": LLAMA | TOKENS | {"no_rope_layer_interval": 2},
    "llama": LLAMA | {"rope_parameters": YARN},
    "mistral": LLAMA | {"sliding_window": 5},
    "ministral": LLAMA | {"sliding_window": 5},
    "qwen2": QWEN,
    "qwen3": QWEN,
    "gpt2": SHAPE,
    "glm4_moe": LLAMA | MIXTURE | {"n_routed_experts": 8, "n_group": 2},
    "gpt_oss": MIXED | {"num_local_experts": 3, "num_experts_per_tok": 2, "rope_parameters": YARN},
    "mixtral": LLAMA | {"num_local_experts": 3},
    "qwen2_moe": QWEN | MIXTURE | {"num_experts": 3, "shared_expert_intermediate_size": 8},
    "qwen3_moe": QWEN | MIXTURE | {"num_experts": 3, "mlp_only_layers": [0]},
}
ENCODERS = {
    "bert": ENCODER,
    "roberta": ENCODER,
    "xlm-roberta": ENCODER,
    "distilbert": SHAPE | {"hidden_dim": 24},
    "modernbert": ENCODER | TOKENS | {"local_attention": 6, "cls_token_id": 0, "sep_token_id": 2},
    "mpnet": ENCODER,
    "nomic_bert": ENCODER,
}

# Keys that transformers' shared code reads, or that one family reads and another must not.
OTHER_VALUES = {
    "add_cross_attention": [True],
    "attention_bias": [True],
    "attention_chunk_size": [4],
    "head_dim": [16],
    "is_causal": [False, True],
    "is_decoder": [True],
    "layer_types": [["sliding_attention", "full_attention"], ["full_attention"] * 2],
    "original_max_position_embeddings": [8],
    "partial_rotary_factor": [0.5],
    "per_layer_config": [{"1": {"rms_norm_eps": 0.5}}],
    "position_embedding_type": ["relative_key"],
    "pruned_heads": [{"0": [1]}],
    "rope_parameters": [
        {"rope_type": "default", "rope_theta": 50.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        *(
            YARN | {key: 0.5}
            for key in ("attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale")
        ),
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
        YARN | {"truncate": False},
        YARN | {"factor": None},
    ],
    "rope_scaling": [{}, {"type": "linear", "factor": 2.0}],
    "rope_theta": [50.0],
    "sliding_window": [3, None],
    "transformers_weights": ["model.safetensors"],
    "a_note": ["that nothing reads"],
}
GENERATION_VALUES = {
    "bad_words_ids": lambda usual: [[[usual[1]]], [usual[1:3]]],
    "begin_suppress_tokens": lambda usual: [usual[:1]],
    "eos_token_id": lambda usual: [usual[2], [63, usual[4]]],
    "exponential_decay_length_penalty": lambda usual: [[1, 2.0]],
    "force_words_ids": lambda usual: [[[9]]],
    "max_length": lambda usual: [len(IDS) + 3],
    "min_length": lambda usual: [len(IDS) + 11],
    "min_new_tokens": lambda usual: [11],
    "sequence_bias": lambda usual: [[[usual[:1], -9.0]], [[usual[1:3], -9.0]]],
    "suppress_tokens": lambda usual: [usual[1:3]],
    "watermarking_config": lambda usual: [{"bias": 9.0}],
}


def other_values(value, rng):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value * 2 or 1, value // 2]
    if isinstance(value, float):
        return [rng.uniform(0.1, 0.9)]
    return (
        ["relu", "gelu_python", "mish"] if isinstance(value, str) else [rng.randrange(3, 9)] * (value is None)
    )


def save(folder, kind, family, settings):
    """Its own initial weights are too tame: biases are 0, norms are 1, and attention is almost even."""
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **settings))
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float(weight.ndim == 1 and name.endswith("weight")), std=0.3)
    model.save_pretrained(folder)
    return model.config


def rewrite(path, original, key, value):
    path.write_text(
        json.dumps({name: each for name, each in (original | {key: value}).items() if each is not ABSENT})
    )


def theirs_or_none(compute):
    """None if transformers itself cannot run the files."""
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            return compute()
    except Exception:
        return None


@pytest.mark.parametrize("case", DECODERS | ENCODERS)
def test_each_key_of_the_config(tmp_path, case):
    family = case.partition("+")[0]
    is_decoder = case in DECODERS
    kind = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel
    config = save(tmp_path, kind, family, (DECODERS | ENCODERS)[case])
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n" * (not is_decoder))
    original = json.loads((tmp_path / "config.json").read_text())

    def ours():
        if is_decoder:
            return tercel.LLM(tmp_path, "reference", "float32", cache_size="1MiB").logits(IDS)
        return tercel.Encoder(tmp_path, "reference").hidden_states([IDS])[0]

    def theirs():
        options = {"dtype": torch.float32, "attn_implementation": "eager"}  # only that applies a soft cap
        model, loading = kind.from_pretrained(tmp_path, output_loading_info=True, **options)
        assert not loading["missing_keys"]  # which it would fill with random numbers
        return model(torch.tensor([IDS]), use_cache=False, return_dict=True)[0][0].numpy()

    rng = random.Random(family)
    keys = [field.name for field in dataclasses.fields(config)] + list(config.attribute_map)
    changes = [(key, value) for key in keys for value in other_values(getattr(config, key), rng)]
    changes += [(key, ABSENT) for key in keys if key in original]
    changes += [(key, value) for key, values in OTHER_VALUES.items() for value in values]
    matched = set()
    for key, value in changes:
        rewrite(tmp_path / "config.json", original, key, value)
        try:
            actual = ours()
        except tercel.CheckpointError as error:
            # Sizes that do not fit the weights are refused by the tensor's name, and an encoder as such.
            said = str(error).replace(str(tmp_path), "")
            is_named = any(cause in said for cause in (key, "the tensor", "it is an encoder"))
            assert is_named or theirs_or_none(theirs) is None, (key, value, said)
            continue
        if (expected := theirs_or_none(theirs)) is not None:
            assert np.abs(actual - expected).max() < 1e-3, (key, value)
            matched.add(key)
    assert "a_note" in matched
    assert len(matched) > len(keys) / 2


def generation_changes(usual):
    for key in sorted(transformers.GenerationConfig().to_dict().keys() - {"do_sample"}):
        for value in GENERATION_VALUES[key](usual) if key in GENERATION_VALUES else [0.3, 3, True]:
            yield key, value


@pytest.mark.parametrize("samples", [False, True])
def test_each_key_of_the_generation_config(tmp_path, samples):
    save(tmp_path, transformers.AutoModelForCausalLM, "qwen2", LLAMA)
    prompt = torch.tensor([IDS])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    usual = model.generate(prompt, max_new_tokens=12)[0, len(IDS) :].tolist()
    greedy = {"eos_token_id": usual[8], "max_length": len(IDS) + 12}
    original = {"do_sample": True, "temperature": 5.0} if samples else greedy

    def theirs():
        """A greedy answer, or the tokens that the first draw may give."""
        model.generation_config = transformers.GenerationConfig.from_pretrained(tmp_path)
        if not samples:
            return model.generate(prompt, return_dict_in_generate=False)[0, len(IDS) :].tolist()
        result = model.generate(prompt, max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
        return set(np.flatnonzero(result.scores[0][0].isfinite()).tolist())

    def ours():
        llm = tercel.LLM(tmp_path, "cpu", "float32", threads=1, cache_size="1MiB", prefix_cache=False)
        if not samples:
            return llm.generate(IDS).token_ids
        return {llm.generate(IDS, max_tokens=1, seed=seed).token_ids[0] for seed in range(40)}

    matched = set()
    for key, value in generation_changes(usual):
        rewrite(tmp_path / "generation_config.json", original, key, value)
        try:
            actual = ours()
        except tercel.Error as error:
            assert key in str(error), (key, value)
            continue
        if (expected := theirs_or_none(theirs)) is not None:
            assert actual <= expected if samples else actual == expected, (key, value)
            matched.add(key)
    assert matched >= {"max_new_tokens", "repetition_penalty", "sequence_bias", "suppress_tokens", "top_k"}
