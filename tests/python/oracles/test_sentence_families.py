"""Tiny embedders and rerankers of the newer families, saved by sentence-transformers and run from text."""

import json

import numpy as np
import pytest
import sentence_transformers
import tercel
import torch
import transformers
from conftest import MINI_LM
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules as stages
from servers import write_byte_tokenizer
from store_families import GEMMA3, MODERNBERT, SIZES, WIDE
from test_chat_rerankers import JUDGING
from test_original_reranker import AFTER, BEFORE, add_answers, question
from test_tokenizer_settings import llama, write

TEXTS = ["a", " Ab  aa 11\n", "Café 你好 🦅", "aa b 1 " * 30]
PROMPTS = {"query": "a 1: ", "document": "b: "}
END = "<|endoftext|>"

pytestmark = pytest.mark.filterwarnings("ignore::tercel.TruncationWarning")


def save_model(folder, kind, settings, positions=160):
    torch.manual_seed(0)
    model_class = getattr(transformers, kind)
    settings = json.loads(json.dumps(settings | {"max_position_embeddings": positions}))
    model = model_class(model_class.config_class(**settings))
    with torch.no_grad():
        for name, value in model.named_parameters():
            value.normal_(float(value.ndim == 1 and name.endswith("weight")), 0.2)
    model.save_pretrained(folder)


def save_qwen(folder, kind, template, **settings):
    """As Qwen3-Embedding's, its tokenizer pads on the left and appends an end token."""
    save_model(folder, kind, WIDE | {"vocab_size": 288} | settings)
    write_byte_tokenizer(folder, special=[END])
    write(folder, tokenizer_config={"tokenizer_class": "Qwen2Tokenizer", "chat_template": template})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left", eos_token=END)
    tokenizer.add_bos_token, tokenizer.add_eos_token = False, True
    tokenizer.save_pretrained(folder)


def assert_close(ours, theirs, device):
    tolerance = 1e-4 if device == "cpu" else 5e-2
    np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=tolerance, equal_nan=False)


def check_embeddings(folder, after, device, **settings):
    first = stages.Transformer(str(folder), max_seq_length=64, **settings)
    model = sentence_transformers.SentenceTransformer(modules=[first, *after], device="cpu", prompts=PROMPTS)
    model.save(str(folder / "whole"), create_model_card=False)
    encoder = tercel.Encoder(folder / "whole", device)
    for name in None, "query":
        assert_close(encoder.embed(TEXTS, prompt_name=name), model.encode(TEXTS, prompt_name=name), device)


@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize("pins_text", [False, True])
def test_qwen3_embedding(tmp_path, device, has_template, pins_text):
    """sentence-transformers puts a text into the chat template, unless `modality_config` says otherwise."""
    template = "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>\n{% endfor %}"
    save_qwen(tmp_path, "Qwen3Model", template if has_template else None)
    pinned = {
        "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        "module_output_name": "token_embeddings",
    }
    after = [stages.Pooling(64, "lasttoken"), stages.Normalize()]
    check_embeddings(tmp_path, after, device, **(pinned if pins_text else {}))


def test_embeddinggemma(tmp_path, device):
    save_model(tmp_path, "Gemma3TextModel", GEMMA3 | {"use_bidirectional_attention": True})
    llama(tmp_path, tokenizer_class="GemmaTokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    tokenizer.save_pretrained(tmp_path)
    linear = {"bias": False, "activation_function": torch.nn.Identity()}
    dense = [stages.Dense(64, 96, **linear), stages.Dense(96, 64, **linear)]
    check_embeddings(tmp_path, [stages.Pooling(64, "mean"), *dense, stages.Normalize()], device)


@pytest.mark.parametrize(("kind", "settings"), [("ModernBertModel", MODERNBERT), ("NomicBertModel", SIZES)])
def test_encoders_with_rotary_positions(tmp_path, real_model, device, kind, settings):
    save_model(tmp_path, kind, settings | {"vocab_size": 30522})
    transformers.AutoTokenizer.from_pretrained(real_model(MINI_LM)).save_pretrained(tmp_path)
    check_embeddings(tmp_path, [stages.Pooling(64, "mean")], device)


@pytest.mark.parametrize(("is_tied", "tokens"), [(True, (88, 77)), (False, (88, 77)), (False, (88,))])
def test_qwen3_reranker(tmp_path, device, is_tied, tokens):
    save_qwen(tmp_path, "Qwen3ForCausalLM", JUDGING, tie_word_embeddings=is_tied)
    first = stages.Transformer(str(tmp_path), transformer_task="text-generation", max_seq_length=140)
    model = sentence_transformers.CrossEncoder(
        modules=[first, LogitScore(*tokens)], device="cpu", prompts=PROMPTS
    )
    model.save(str(tmp_path / "whole"), create_model_card=False)
    encoder = tercel.Encoder(tmp_path / "whole", device)
    for name in None, "query":
        ranked = sorted(encoder.rerank("why?", TEXTS, prompt_name=name), key=lambda each: each.index)
        theirs = model.predict([("why?", text) for text in TEXTS], prompt_name=name)
        assert_close([each.score for each in ranked], theirs, device)


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_original_qwen3_reranker(tmp_path, device, is_tied):
    """Its model card encodes three parts, cuts the middle one, and takes a softmax over two logits."""
    folder = tmp_path / "Qwen3-Reranker-0.6B"
    save_model(folder, "Qwen3ForCausalLM", WIDE | {"vocab_size": 288, "tie_word_embeddings": is_tied}, 512)
    write_byte_tokenizer(folder, special=["<|im_start|>", END])
    add_answers(folder)
    write(folder, tokenizer_config={"tokenizer_class": "Qwen2Tokenizer"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    answers = tokenizer.convert_tokens_to_ids(["no", "yes"])
    theirs = []
    for text in TEXTS:
        before, pair, after = tokenizer(
            [BEFORE, question("why?", text), AFTER], add_special_tokens=False
        ).input_ids
        ids = before + pair[: 384 - len(before) - len(after)] + after
        theirs.append(model(torch.tensor([ids])).logits[0, -1, answers].softmax(0)[1].item())
    ranked = tercel.Encoder(folder, device, max_length=384).rerank("why?", TEXTS)
    assert_close([each.score for each in sorted(ranked, key=lambda each: each.index)], theirs, device)
