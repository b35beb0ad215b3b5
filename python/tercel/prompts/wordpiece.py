"""BERT's and MPNet's tokenizer, whose vocabulary is in tokenizer.json or in the older vocab.txt."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tercel.prompts.tokenizer_settings import AddedToken, TokenizerSettings


def read_vocabulary(text: str) -> dict[str, int]:
    """From the text of a vocab.txt. The library's reader would keep a byte-order mark in the first word."""
    return {word.rstrip(): index for index, word in enumerate(text.removesuffix("\n").split("\n"))}


def build(
    vocabulary: dict[str, int],
    settings: TokenizerSettings,
    named: Mapping[str, AddedToken],
    *,
    doubles_separator: bool,
) -> str:
    """The text of its tokenizer.json, without added tokens."""
    tokenizer = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=named["unk_token"].content))
    lowers = settings.flag("do_lower_case", True)
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
        strip_accents=settings.flag("strip_accents", lowers),
        lowercase=lowers,
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = _framing(named["cls_token"], named["sep_token"], doubles_separator)
    return str(tokenizer.to_str())


def _framing(first: AddedToken, last: AddedToken, doubles_separator: bool) -> Any:
    if hasattr(processors, "BertProcessing"):  # before tokenizers 1.0
        kind = "RobertaProcessing" if doubles_separator else "BertProcessing"
        return getattr(processors, kind)((last.content, last.id), (first.content, first.id))
    single = [{"ids": [first.id]}, {"seq": "A"}, {"ids": [last.id]}]
    if doubles_separator:
        pair = [*single, {"ids": [last.id]}, {"seq": "B"}, {"ids": [last.id]}]
    else:
        pair = [*single, {"seq": "B", "type_id": 1}, {"ids": [last.id], "type_id": 1}]
    return processors.TemplateProcessing(single, pair)
