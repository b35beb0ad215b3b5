"""A model generates as its generation_config.json says, or is refused by name."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import tercel
from checkpoints import change_config

PROMPT = [5, 6, 7, 8]


def load(folder, **settings):
    change_config(folder, settings, "generation_config.json")
    return tercel.LLM(folder, "cpu", cache_size="1MiB")


def greedy(llm, count, bias):
    """The answer by the model's own logits. `bias(step)` maps tokens to what is added to theirs."""
    ids = list(PROMPT)
    for step in range(count):
        scores = llm.logits(ids)[-1].copy()
        for token, added in bias(step).items():
            scores[token] += added
        ids.append(int(scores.argmax()))
    return ids[len(PROMPT) :]


@pytest.fixture
def usual(tiny):
    return load(tiny).generate(PROMPT, max_tokens=8).token_ids


def test_banned_and_biased_tokens(tiny, usual):
    llm = load(
        tiny, suppress_tokens=[usual[1], 10**6], bad_words_ids=[[usual[0]]], sequence_bias=[[[3], 2.5]]
    )
    expected = greedy(llm, 8, lambda _: {usual[0]: -np.inf, usual[1]: -np.inf, 3: 2.5})
    assert llm.generate(PROMPT, max_tokens=8).token_ids == expected
    assert llm.generate(PROMPT, max_tokens=8, logit_bias={usual[0]: 100}).token_ids == expected


def test_a_token_that_is_banned_only_at_the_start(tiny):
    llm = load(tiny, begin_suppress_tokens=[3], sequence_bias=[[[3], 50.0]])
    first, *rest = llm.generate(PROMPT, max_tokens=3).token_ids
    assert first != 3
    assert rest == [3, 3]


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"max_new_tokens": 3, "max_length": 5}, 3),
        ({"max_length": 10}, 6),
        ({"max_length": 20}, 124),  # transformers' default, which old versions wrote out
        ({"max_length": 4}, 124),
    ],
)
def test_the_default_length_is_one_that_a_request_may_change(tiny, settings, count):
    llm = load(tiny, **settings)
    assert len(llm.generate(PROMPT).token_ids) == count
    assert len(llm.generate(PROMPT, max_tokens=30).token_ids) == 30
    assert len(llm.generate(PROMPT, min_tokens=30).token_ids) == max(count, 30)


@pytest.mark.parametrize("settings", [{"min_new_tokens": 3}, {"min_length": 7}])
def test_the_default_minimum(tiny, settings):
    llm = load(tiny, eos_token_id=3, sequence_bias=[[[3], 50.0]], bad_words_ids=[[3]], **settings)
    assert llm.generate(PROMPT).token_ids.index(3) == 3
    assert llm.generate(PROMPT, min_tokens=1).token_ids.index(3) == 1
    assert len(llm.generate(PROMPT, max_tokens=2).token_ids) == 2


def test_stop_strings_end_an_answer_beside_the_requests_own(byte_model, tmp_path):
    folder = shutil.copytree(byte_model, tmp_path / "model")
    x = load(folder).tokenize("x")[-1]
    llm = load(folder, stop_strings="xxx", sequence_bias=[[[x], 1000.0]])
    assert llm.generate("a", max_tokens=9, stop="y").token_ids == [x] * 3
    assert llm.generate("a", max_tokens=9, ignore_eos=True).text == "x" * 9


@pytest.mark.parametrize(("settings", "kept"), [({}, 50), ({"top_k": None}, 50), ({"top_k": 0}, 200)])
def test_sampling_keeps_fifty_tokens_unless_told_otherwise(tiny, settings, kept):
    llm = load(tiny, do_sample=True, temperature=50.0, **settings)
    ranks = np.argsort(np.argsort(-llm.logits(PROMPT)[-1]))
    drawn = [llm.generate(PROMPT, max_tokens=1, seed=seed).token_ids[0] for seed in range(60)]
    assert kept * 0.8 < ranks[drawn].max() < kept


def test_config_json_holds_the_settings_only_if_there_is_no_other_file(tiny):
    change_config(tiny, {"max_new_tokens": 2})
    assert len(tercel.LLM(tiny, cache_size="1MiB").generate(PROMPT).token_ids) == 2
    assert len(load(tiny).generate(PROMPT).token_ids) == 124


def test_neutral_and_unknown_settings_change_nothing(tiny, usual):
    neutral = {"num_beams": 1, "no_repeat_ngram_size": 0, "forced_eos_token_id": None, "guidance_scale": 1.0}
    idle = {
        "typical_p": 0.5,
        "length_penalty": 2.0,
        "cache_implementation": "hybrid",
        "chat_format": "chatml",
    }
    assert load(tiny, **neutral, **idle).generate(PROMPT, max_tokens=8).token_ids == usual


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"typical_p": 0.9, "do_sample": True},
        {"penalty_alpha": 0.6},
        {"forced_eos_token_id": 2},
        {"sequence_bias": [[[1, 2], 1.0]]},
        {"stop_strings": ["needs a tokenizer"]},
    ],
)
def test_what_cannot_be_done_is_refused_with_a_way_forward(tiny, usual, settings):
    with pytest.raises(tercel.CheckpointError, match=f"{next(iter(settings))}.*generation_config=False"):
        load(tiny, **settings, eos_token_id=usual[0])
    llm = tercel.LLM(tiny, "cpu", cache_size="1MiB", generation_config=False)
    assert llm.generate(PROMPT).token_ids == usual[:1]


def test_the_command_takes_the_models_limit_unless_told_not_to(byte_model, tmp_path):
    folder = shutil.copytree(byte_model, tmp_path / "model")
    load(folder, max_new_tokens=3, sequence_bias=[[load(folder).tokenize("x")[-1:], 1000.0]])

    def generate(*flags):
        command = [sys.executable, "-m", "tercel", "generate", folder, "--prompt=a", "--threads=1", *flags]
        return subprocess.run(command, capture_output=True, check=True).stdout.strip()

    assert generate() == b"xxx"
    assert generate("--no-generation-config", "--max-tokens=3") != b"xxx"
