import gzip
import json
import shutil

import pytest
from servers import Server
from tercel.prompts.chat import Chat
from tercel.prompts.conversation import Conversation
from tercel.prompts.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def qwen2(golden, tmp_path_factory):
    """Qwen2's tokenizer.json, put together from its published vocabulary and merges."""
    source = golden / "tokenizers/qwen2"
    vocabulary = json.loads(gzip.decompress((source / "vocab.json.gz").read_bytes()))
    merges = gzip.decompress((source / "merges.txt.gz").read_bytes()).decode().strip("\n").split("\n")
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    words += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 151643 + i, "content": text, **flags} for i, text in enumerate(specials)],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    folder = tmp_path_factory.mktemp("qwen2")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(golden / "configs/qwen1.5-14b-chat-gptq-int4/tokenizer_config.json", folder)
    return Tokenizer(folder)


@pytest.fixture
def mistral(golden, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(
        gzip.decompress((golden / "tokenizers/mistral-v0.3/tokenizer.json.gz").read_bytes())
    )
    return tmp_path


def chat_ids(tokenizer, messages):
    chat = Chat(tokenizer._folder, tokenizer)
    return chat.encode(chat.render(Conversation(messages)))


@pytest.mark.parametrize("name", ["qwen2", "gpt2", "bert-uncased"])
def test_published_cases(golden, qwen2, name):
    folder = golden / "tokenizers" / name
    tokenizer = qwen2 if name == "qwen2" else Tokenizer(folder)
    texts = (folder / "cases.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        [int(word) for word in line.split()] for line in (folder / "cases.out").read_text().splitlines()
    ]
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected


def test_published_sentencepiece_cases(golden, mistral):
    entries = json.loads((golden / "tokenizers/mistral-v0.3/encodings.json").read_text())["entries"]
    tokenizer = Tokenizer(mistral)
    assert [tokenizer.encode(entry["text"]) for entry in entries] == [
        entry["ids_special"] for entry in entries
    ]


def test_the_qwen2_chat_prompt(qwen2):
    system = [151644, 8948, 198, 2610, 525, 264, 10950, 17847, 13, 151645, 198]
    user = [151644, 872, 198, 105043, 100165, 11319, 151645, 198]
    assert chat_ids(qwen2, [{"role": "user", "content": "你是谁？"}]) == [
        *system,
        *user,
        151644,
        77091,
        198,
    ]


def test_an_emoji_in_three_of_qwen2s_tokens_streams_whole(qwen2, make_tiny):
    folder = make_tiny(vocab_size=152064, tie_word_embeddings=True, num_hidden_layers=1)
    (folder / "tokenizer.json").write_text(qwen2.source())
    with Server(folder) as server:
        chunks = [
            chunk.choices[0]
            for chunk in server.complete(
                "a", stream=True, extra_body={"guided_choice": ["🫨"], "return_token_ids": True}
            )
        ]
        assert [token for chunk in chunks for token in chunk.token_ids][:3] == [9284, 104, 101]
        assert [chunk.text for chunk in chunks if chunk.text] == ["🫨"]
        padding = server.complete("a", logit_bias={"152000": 100}, extra_body={"return_token_ids": True})
        assert max(padding.choices[0].token_ids) < 151646


def test_a_chat_has_one_start_token(mistral):
    config = {"bos_token": {"content": "<s>"}, "chat_template": "{{ bos_token }}{{ messages[0].content }}"}
    (mistral / "tokenizer_config.json").write_text(json.dumps(config))
    assert chat_ids(Tokenizer(mistral), HELLO).count(1) == 1


def test_stale_truncation_is_ignored(mistral):
    settings = json.loads((mistral / "tokenizer.json").read_text())
    settings["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    (mistral / "tokenizer.json").write_text(json.dumps(settings))
    assert len(Tokenizer(mistral).encode("a b c d e f g")) == 8
