"""Encoders beside transformers and sentence-transformers, on the same files."""

import json
import shutil

import numpy as np
import pytest
import sentence_transformers
import tercel
import torch
import transformers
from conftest import MINI_LM, MPNET, RERANKER, ROOT
from sentence_transformers.sentence_transformer import modules as stages
from tercel import _native
from test_against_transformers import largest_error, logits_of

TEXTS = [
    "My name is Wolfgang and I live in Berlin.",
    "A gripping, beautifully made film.",
    "",
    "  Les châteaux de la Loire — 你好, WORLD! 🦅 [MASK]\tend ",
    "What a dull waste of two hours. " * 9,
]
LONG = [("Hello world, " * 100)[:1200], (ROOT / "docs/architecture.md").read_text(), "word " * 200_000]

SHAPE = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 3}
FAMILIES = {
    "bert": SHAPE,
    "roberta": SHAPE | {"type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "xlm-roberta": SHAPE | {"pad_token_id": 3, "hidden_act": "gelu_new"},
    "distilbert": {"n_layers": 2, "dim": 48, "hidden_dim": 72, "n_heads": 3, "activation": "relu"},
    "gpt2": {"n_layer": 2, "n_embd": 48, "n_head": 3, "pad_token_id": 1},
}


def cosines(ours, theirs):
    return (ours * theirs).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1)


def assert_close(ours, theirs, device):
    tolerance = 2e-4 if device == "cpu" else 3e-2
    np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance, equal_nan=False)


def saved(kind, family, folder, **settings):
    torch.manual_seed(0)
    model = kind.from_config(
        transformers.AutoConfig.for_model(family, **{"vocab_size": 203} | FAMILIES[family] | settings)
    )
    with torch.no_grad():
        for name, value in model.named_parameters():
            is_gain = value.ndim == 1 and name.endswith("weight")
            value.normal_(float(is_gain), 0.2)
    model.eval().save_pretrained(folder)
    return model


@pytest.mark.parametrize("head", ["", "ForSequenceClassification", "ForTokenClassification"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_and_head_with_padding_on_either_side(family, head, device, tmp_path):
    model = saved(getattr(transformers, f"AutoModel{head}"), family, tmp_path, num_labels=3)
    mask = torch.ones(4, 70, dtype=torch.long)
    mask[1, 9:] = mask[2, 1:] = mask[3, 20:25] = 0
    if head != "ForSequenceClassification":  # whose first token is never padding
        mask[3, :4] = 0
    ids = torch.randint(4, 203, mask.shape).masked_fill(mask == 0, model.config.pad_token_id)
    types = torch.randint(2, mask.shape) if family in ("bert", "xlm-roberta") else None
    with torch.no_grad():
        theirs = model(
            input_ids=ids, attention_mask=mask, **({} if types is None else {"token_type_ids": types})
        )[0].numpy()

    encoder = tercel.Encoder(tmp_path, device)
    run = encoder.logits if head else encoder.hidden_states
    if head == "ForSequenceClassification":
        assert_close(run(ids, mask, types), theirs, device)
        return
    assert_close(run(ids, mask, types, padded=True), theirs * mask.numpy()[..., None], device)
    assert [len(rows) for rows in run(ids.numpy(), mask.bool(), types)] == mask.sum(1).tolist()


def test_gpt2_scores_every_position(real_model, device):
    folder = real_model("distilbert/distilgpt2")
    llm = tercel.LLM(folder, "cpu", cache_size="64MiB")
    ids = [llm.tokenize(text) for text in TEXTS[3:]]
    halved = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
    for ours, row in zip(tercel.Encoder(folder, device).logits(ids), ids, strict=True):
        expected = llm.logits(row)
        if device == "cpu":
            np.testing.assert_allclose(ours, expected, rtol=1e-4, equal_nan=False)
        else:  # logits near zero are differences of large sums, so float16 keeps few of their digits
            assert largest_error(ours, expected) < 2 * largest_error(logits_of(halved, row), expected)


def test_minilm_matches_sentence_transformers(real_model, device):
    folder = real_model(MINI_LM)
    theirs = sentence_transformers.SentenceTransformer(str(folder), device="cpu").encode(TEXTS + LONG)
    with pytest.warns(tercel.TruncationWarning, match="cut 3 of the texts to 256") as caught:
        ours = tercel.Encoder(folder, device).embed(TEXTS + LONG)
    assert caught[0].message.indices == [5, 6, 7]
    assert cosines(ours, theirs).min() > (0.9999 if device == "cpu" else 0.999)
    assert_close(ours, theirs, device)


def test_mpnet_matches_sentence_transformers(real_model, device):
    folder, texts = real_model(MPNET), [*TEXTS, "a <mask> b </s> [UNK] [unk] <S>", LONG[1]]
    theirs = sentence_transformers.SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1)
    with pytest.warns(tercel.TruncationWarning, match="to 384"):
        ours = tercel.Encoder(folder, device).embed(texts)
    assert np.abs(ours - theirs).max() < (1e-4 if device == "cpu" else 5e-3)


@pytest.mark.parametrize("modes", ["cls", "lasttoken", ("weightedmean", "max", "mean_sqrt_len_tokens")])
def test_sentence_transformers_stages(modes, real_model, device, tmp_path):
    saved(transformers.AutoModel, "bert", tmp_path / "base", vocab_size=30522)
    transformers.AutoTokenizer.from_pretrained(real_model(MINI_LM)).save_pretrained(tmp_path / "base")
    pooling = stages.Pooling(48, modes)
    modules = [
        stages.Transformer(str(tmp_path / "base"), max_seq_length=20),
        pooling,
        stages.Dense(pooling.pooling_output_dimension, 21),
        stages.Normalize(),
        stages.Dense(21, 10, bias=False, activation_function=torch.nn.Identity()),
    ]
    model = sentence_transformers.SentenceTransformer(
        modules=modules, device="cpu", prompts={"query": "ask: "}, default_prompt_name="query", truncate_dim=7
    )
    model.save(str(tmp_path / "whole"), create_model_card=False)
    with pytest.warns(tercel.TruncationWarning):
        assert_close(tercel.Encoder(tmp_path / "whole", device).embed(TEXTS), model.encode(TEXTS), device)


def their_outputs(kind, folder, *texts):
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        *texts, padding=True, truncation=True, max_length=512, return_tensors="pt"
    )
    with torch.no_grad():
        return batch, kind.from_pretrained(folder, dtype=torch.float32)(**batch)[0].numpy()


@pytest.mark.parametrize("name", ["google-bert/bert-base-cased", "FacebookAI/roberta-base"])
def test_base_models_match_transformers(name, real_model):
    batch, theirs = their_outputs(transformers.AutoModel, real_model(name), TEXTS + LONG[1:2])
    mask = batch["attention_mask"].numpy()
    encoder = tercel.Encoder(real_model(name), "cpu")
    assert_close(
        encoder.hidden_states(batch["input_ids"], mask, padded=True), theirs * mask[..., None], "cpu"
    )
    assert_close(encoder.embed(TEXTS), ((theirs * mask[..., None]).sum(1) / mask.sum(1)[:, None])[:-1], "cpu")


def test_reranker_matches_transformers(real_model):
    query, documents = "Where does Wolfgang live?", [*reversed(TEXTS), LONG[1]]
    _, theirs = their_outputs(
        transformers.AutoModelForSequenceClassification, real_model(RERANKER), [query] * 6, documents
    )
    with pytest.warns(tercel.TruncationWarning):
        ranking = tercel.Encoder(real_model(RERANKER), "cpu").rerank(query, documents)
    assert [each.index for each in ranking] == np.argsort(-theirs[:, 0]).tolist()
    assert ranking[0].index == 4
    for each in ranking:
        assert_close(
            [each.logit, each.score], [theirs[each.index, 0], 1 / (1 + np.exp(-theirs[each.index, 0]))], "cpu"
        )


def test_entities_match_transformers(real_model):
    folder = real_model("dslim/bert-base-NER")
    batch, theirs = their_outputs(transformers.AutoModelForTokenClassification, folder, TEXTS)
    results = tercel.Encoder(folder, "cpu").classify(TEXTS)
    for ours, logits, mask in zip(results, theirs, batch["attention_mask"].bool().numpy(), strict=True):
        assert_close([token.logits for token in ours], logits[mask], "cpu")
    assert [(each.token, each.label) for each in results[0] if each.label != "O"] == [
        ("Wolfgang", "B-PER"),
        ("Berlin", "B-LOC"),
    ]


def test_sentiment_matches_transformers(real_model):
    folder = real_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    encoder = tercel.Encoder(folder, "cpu")
    pipeline = transformers.pipeline("text-classification", str(folder), device="cpu")
    for ours, theirs in zip(encoder.classify(TEXTS), pipeline(TEXTS), strict=True):
        assert (ours.label, ours.score) == (theirs["label"], pytest.approx(theirs["score"], abs=1e-5))
    _, theirs = their_outputs(transformers.AutoModelForSequenceClassification, folder, TEXTS[:1], TEXTS[1:2])
    assert_close(encoder.classify([tuple(TEXTS[:2])])[0].logits, theirs[0], "cpu")
    with pytest.raises(tercel.InvalidArgument, match="could mean either"):
        encoder.classify(tuple(TEXTS[:2]))


def test_old_files_load(real_model, tmp_path):
    shutil.copytree(real_model(MINI_LM), tmp_path, dirs_exist_ok=True)
    ids = json.loads((tmp_path / "tokenizer.json").read_bytes())["model"]["vocab"]
    (tmp_path / "tokenizer.json").unlink()
    lines = "".join(f"{token}\r\n" for token in sorted(ids, key=ids.get))
    (tmp_path / "vocab.txt").write_bytes(lines.encode("utf-8-sig"))
    config = json.loads((tmp_path / "config.json").read_text())
    del config["model_type"], config["architectures"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert np.array_equal(
        *(tercel.Encoder(folder).embed(TEXTS) for folder in (tmp_path, real_model(MINI_LM)))
    )


def test_bad_calls_are_refused(real_model):
    encoder = tercel.Encoder(real_model(MINI_LM), too_long="refuse", max_length=16)
    assert encoder.embed([]).shape == (0, 384)
    assert np.linalg.norm(encoder.embed("One", dimensions=np.int64(5))) == pytest.approx(1)
    for message, call in {
        "text 1 is longer than the limit of 16": lambda: encoder.embed(["short", TEXTS[4]]),
        "text 1 is NoneType": lambda: encoder.embed(["a", None]),
        "not valid Unicode": lambda: encoder.embed("\ud800"),
        "dimensions is 385": lambda: encoder.embed("a", dimensions=385),
        "no head": lambda: encoder.classify("a"),
        "cannot rerank": lambda: encoder.rerank("a", ["b"]),
        "ids must have a row": lambda: encoder.hidden_states([1, 2]),
        "mask must have a row": lambda: encoder.hidden_states([[1], [2]], [[1]]),
        "only 0 and 1": lambda: encoder.hidden_states([[1]], [[-1e4]]),
        "integers": lambda: encoder.hidden_states([[1.5]]),
        "max_length is 513": lambda: tercel.Encoder(real_model(MINI_LM), max_length=513),
    }.items():
        with pytest.raises(tercel.InvalidArgument, match=message):
            call()


def test_models_of_the_wrong_kind_are_refused(real_model, tiny, tmp_path):
    with pytest.raises(tercel.CheckpointError, match="cannot generate text"):
        tercel.LLM(real_model(MINI_LM))
    with pytest.raises(tercel.CheckpointError, match="only generates text"):
        tercel.Encoder(tiny)
    shutil.copy(real_model(MINI_LM) / "config.json", tmp_path)
    for stage, message in (
        ({"type": "LSTM"}, "expected Pooling"),
        ({"type": "Pooling", "path": "../x"}, "within"),
    ):
        (tmp_path / "modules.json").write_text(json.dumps([{"type": "Transformer"}, stage]))
        with pytest.raises(tercel.CheckpointError, match=message):
            _native.check_encoder_config(tmp_path)
