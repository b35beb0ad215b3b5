"""Puts a checkpoint's tokenizer together from its files, as transformers' AutoTokenizer does."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tercel.errors import CheckpointError, first_line
from tercel.hub.files import read_json, read_text
from tercel.prompts import tokenizer_classes, wordpiece
from tercel.prompts.tokenizer_classes import AS_WRITTEN, BERT, TokenizerClass
from tercel.prompts.tokenizer_file import TokenizerFile
from tercel.prompts.tokenizer_settings import AddedToken, TokenizerSettings


@dataclass(frozen=True)
class TokenizerSource:
    text: str
    """A tokenizer.json with every setting applied that such a file can hold."""
    added_tokens: list[AddedToken]
    named_tokens: dict[str, AddedToken]
    splits_special_tokens: bool
    truncation_side: str
    gives_types: bool


def assemble(settings: TokenizerSettings) -> TokenizerSource | None:
    """None if the folder has no tokenizer."""
    path = settings.folder / "tokenizer.json"
    try:
        if (text := read_text(path)) is not None:
            file = TokenizerFile(text, path)
            return _assemble(settings, file, lambda: file.vocabulary)
        path = settings.folder / "vocab.txt"
        if (words := read_text(path)) is not None:
            return _assemble(settings, None, cache(lambda: wordpiece.read_vocabulary(words)))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise CheckpointError(f"cannot read {path}: {first_line(error)} is missing or misshapen") from error
    return None


def _assemble(
    settings: TokenizerSettings, file: TokenizerFile | None, vocabulary: Callable[[], dict[str, int]]
) -> TokenizerSource:
    config = read_json(settings.folder / "config.json")
    kind = tokenizer_classes.choose(settings, config, file)
    parts = file.parts if file else {}
    padding, truncation = parts.get("padding") or {}, parts.get("truncation") or {}
    named = settings.named_tokens(
        {"pad_token": padding["pad_token"], **kind.tokens} if padding else kind.tokens
    )
    written = file.added_tokens if file else []
    added = _numbered(
        _added_tokens(settings, kind, written, named.values()), written, vocabulary, settings.folder
    )
    named = {role: added.get(token.content, token) for role, token in named.items()}

    if file is None or kind.model == BERT.model:
        if (unknown := named["unk_token"].content) not in vocabulary():
            raise CheckpointError(f"the vocabulary in {settings.folder} lacks the token {unknown!r}")
        text = wordpiece.build(vocabulary(), settings, named, doubles_separator=kind.doubles_separator)
        file = TokenizerFile(text, settings.folder)
    elif kind.stages:
        file.parts |= kind.stages(file, settings, named)
    tokenizer_classes.repair_mistral_words(file, settings, config)
    if settings.lowers:
        stages = [{"type": "Lowercase"}, *file.stages("normalizer")]
        file.parts["normalizer"] = {"type": "Sequence", "normalizers": stages}
    tokens = sorted(added.values(), key=lambda token: token.id)
    # Many files keep their padding and truncation from training.
    file.parts |= {"added_tokens": list(map(vars, tokens)), "padding": None, "truncation": None}

    side = settings.values.get("truncation_side", truncation.get("direction", "right").lower())
    if side not in ("left", "right"):
        settings.refuse("truncation_side", "left or right")
    inputs = settings.values.get("model_input_names")
    gives_types = kind.gives_types if inputs is None else "token_type_ids" in inputs
    splits = settings.flag("split_special_tokens", False)
    return TokenizerSource(file.text(), tokens, named, splits, side, gives_types)


def _added_tokens(
    settings: TokenizerSettings, kind: TokenizerClass, written: list[AddedToken], named: Iterable[AddedToken]
) -> list[AddedToken]:
    """In the order in which transformers adds them. `written` are those of tokenizer.json."""
    declared = settings.declared | ({} if settings.lists_tokens else {token.id: token for token in written})
    tokens = {token.content: token for token in written} if kind is AS_WRITTEN else {}
    special = [replace(token, special=True) for token in named]
    names = {token.content for token in special}
    for _, token in sorted(declared.items()):
        if (known := tokens.get(token.content)) is None or replace(token, id=known.id) != known:
            tokens[token.content] = replace(token, special=True) if token.content in names else token
    for token in special + settings.extras:
        if kind.resets_flags:
            tokens[token.content] = AddedToken(token.content)
        tokens.setdefault(token.content, token)
    return [token for token in tokens.values() if token.content]


def _numbered(
    tokens: list[AddedToken],
    written: list[AddedToken],
    vocabulary: Callable[[], dict[str, int]],
    folder: Path,
) -> dict[str, AddedToken]:
    """A token has its id in the vocabulary, or else the next free one, whatever id the settings give it.

    The engine numbers them in the same way, in src/text/vocabulary.cpp.
    """
    ids = {token.content: token.id for token in written}
    if ids.keys() != {token.content for token in tokens}:
        own = vocabulary()
        free = len(own)
        for token in tokens:
            index = own.get(token.content, free)
            free = max(free, index + 1)
            holder = next((other for other in written if other.id == index), token)
            if index >= len(own) and holder.content != token.content:
                raise CheckpointError(
                    f"{folder}: tokenizer.json gives the id {index} to {holder.content!r}, and "
                    f"added_tokens_decoder or added_tokens.json gives it to {token.content!r}"
                )
            ids[token.content] = index
    return {token.content: replace(token, id=ids[token.content]) for token in tokens}
