"""BERT's tokenizer, for the many checkpoints that are older than tokenizer.json."""

import json
from pathlib import Path

from tercel.errors import CheckpointError
from tercel.files import read_json, read_text


def describe(folder: Path) -> str | None:
    """What its tokenizer.json would say. None if the folder has no vocab.txt."""
    text = read_text(folder / "vocab.txt")
    if text is None:
        return None
    vocabulary = {word: index for index, word in enumerate(text.removesuffix("\n").split("\n"))}
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    if "Bert" not in (kind := str(settings.get("tokenizer_class") or "Bert")) or "Japanese" in kind:
        raise CheckpointError(f"{folder} has no tokenizer.json, and vocab.txt is not enough for its {kind!r}")

    def special(role: str) -> str:
        given = settings.get(f"{role}_token") or f"[{role.upper()}]"
        return str(given.get("content") if isinstance(given, dict) else given)

    first, last, unknown = (special(role) for role in ("cls", "sep", "unk"))
    if missing := [word for word in (first, last, unknown) if word not in vocabulary]:
        raise CheckpointError(f"{folder / 'vocab.txt'} lacks the token {missing[0]!r}")
    specials = {first, last, unknown, special("pad"), special("mask")} & vocabulary.keys()
    added = read_json(folder / "added_tokens.json") | {word: vocabulary[word] for word in specials}
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    return json.dumps(
        {
            "added_tokens": [
                {
                    "id": index,
                    "content": word,
                    "special": word in specials,
                    "normalized": word not in specials,
                }
                | flags
                for word, index in sorted(added.items(), key=lambda item: str(item[1]).zfill(10))
            ],
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
                "strip_accents": settings.get("strip_accents"),
                "lowercase": settings.get("do_lower_case", True),
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {
                "type": "BertProcessing",
                "cls": [first, vocabulary[first]],
                "sep": [last, vocabulary[last]],
            },
            "model": {
                "type": "WordPiece",
                "vocab": vocabulary,
                "unk_token": unknown,
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
            },
        }
    )
