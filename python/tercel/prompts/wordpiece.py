"""BERT's tokenizer, whose vocabulary may be in tokenizer.json or, in older checkpoints, in vocab.txt."""

from collections.abc import Mapping

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tercel.prompts.tokenizer_settings import AddedToken, TokenizerSettings


def read_vocabulary(text: str) -> dict[str, int]:
    """From the text of a vocab.txt. The library's reader would keep a byte-order mark in the first word."""
    return {word.rstrip(): index for index, word in enumerate(text.removesuffix("\n").split("\n"))}


def build(vocabulary: dict[str, int], settings: TokenizerSettings, named: Mapping[str, AddedToken]) -> str:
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
    first, last = named["cls_token"], named["sep_token"]
    if hasattr(processors, "BertProcessing"):  # before tokenizers 1.0
        tokenizer.post_processor = processors.BertProcessing(
            (last.content, last.id), (first.content, first.id)
        )
    else:
        single = [{"ids": [first.id]}, {"seq": "A"}, {"ids": [last.id]}]
        pair = [*single, {"seq": "B", "type_id": 1}, {"ids": [last.id], "type_id": 1}]
        tokenizer.post_processor = processors.TemplateProcessing(single, pair)
    return str(tokenizer.to_str())
