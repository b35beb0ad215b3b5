"""The settings that a checkpoint keeps outside tokenizer.json, merged as transformers merges them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from tercel.errors import CheckpointError
from tercel.hub.files import read_json

ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ["special", "normalized", "single_word", "lstrip", "rstrip"]
# transformers reads these too, to find another file or to pass arguments by position.
_REFUSED = ["fast_tokenizer_files", "init_inputs"]


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole, before the rest of a text is split. Its fields are tokenizer.json's."""

    content: str
    id: int = -1
    special: bool = True
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False

    @classmethod
    def parse(cls, entry: Any, where: str) -> "AddedToken":
        """From its spelling alone, which makes it special, or from an object with its flags."""
        if isinstance(entry, str):
            return cls(entry)
        if not isinstance(entry, dict) or not isinstance(entry.get("content"), str):
            raise CheckpointError(f"{where} holds {entry!r:.60}, expected a token")
        flags = {"special": False, "normalized": not entry.get("special")}
        flags |= {flag: bool(entry[flag]) for flag in _FLAGS if entry.get(flag) is not None}
        return cls(entry["content"], entry.get("id", -1), **flags)


class TokenizerSettings:
    """tokenizer_config.json, and the two older files that transformers reads if it has no list of tokens.

    A key that nothing here or in `tokenizer_classes` reads has no effect on transformers' ids either. That
    includes `add_bos_token` and `add_eos_token`, which it ignores beside a tokenizer.json or a vocab.txt.
    """

    def __init__(self, folder: Path, overrides: Mapping[str, Any], *, lowers: bool) -> None:
        self.folder = folder
        self.lowers = lowers
        self.values = config = read_json(folder / "tokenizer_config.json") | dict(overrides)
        for key in _REFUSED:
            if config.get(key):
                self.refuse(key, "none")
        self.lists_tokens = "added_tokens_decoder" in config
        """Whether `declared` is the whole list, and so replaces that of tokenizer.json."""
        older = {} if self.lists_tokens else read_json(folder / "special_tokens_map.json")
        self.values = config | {key: _made_special(value) for key, value in older.items()} | dict(overrides)

        self.extras = self._extras(
            config.get("extra_special_tokens") or config.get("additional_special_tokens")
        )
        """The special tokens that have no name."""
        self.declared = self._listed() if self.lists_tokens else self._in_added_tokens_json()
        """Added tokens, by the id that the files give them."""
        self.extras += self._extras(older.get("extra_special_tokens"))
        self.extras = self.extras or self._extras(older.get("additional_special_tokens"))

    def named_tokens(self, defaults: Mapping[str, str | AddedToken]) -> dict[str, AddedToken]:
        """`bos_token` and its like, in the order in which transformers gives ids to new ones."""
        given = dict.fromkeys(ROLES) | dict(defaults)
        given |= {
            key: value
            for key, value in self.values.items()
            if key in given or (key.endswith("_token") and isinstance(value, str | dict))
        }
        if isinstance(extra := self.values.get("extra_special_tokens"), dict):
            given |= extra
        return {
            key: value if isinstance(value, AddedToken) else self._token(value, key)
            for key, value in given.items()
            if value is not None
        }

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key)
        if value is not None and not isinstance(value, bool):
            self.refuse(key, "true or false")
        return default if value is None else value

    def refuse(self, key: str, expected: str) -> NoReturn:
        path = self.folder / "tokenizer_config.json"
        raise CheckpointError(f"{path}: {key} is {self.values.get(key)!r:.60}, expected {expected}")

    def _token(self, entry: Any, key: str) -> AddedToken:
        return AddedToken.parse(entry, f"{self.folder}: the tokenizer's {key}")

    def _extras(self, entries: Any) -> list[AddedToken]:
        listed = entries if isinstance(entries, list) else []
        return [self._token(_made_special(entry), "list of special tokens") for entry in listed]

    def _listed(self) -> dict[int, AddedToken]:
        key = "added_tokens_decoder"
        entries = self.values[key]
        if not isinstance(entries, dict) or not all(index.isdecimal() for index in entries):
            self.refuse(key, "tokens by their ids")
        return {int(index): self._token(entry, key) for index, entry in entries.items()}

    def _in_added_tokens_json(self) -> dict[int, AddedToken]:
        path = self.folder / "added_tokens.json"
        ids = read_json(path)
        if not all(isinstance(index, int) for index in ids.values()):
            raise CheckpointError(f"{path} must give each token an id")
        named = [token for key, token in self.named_tokens({}).items() if key in ROLES]
        special = {token.content for token in named + self.extras}
        tokens = {index: AddedToken(content) for content, index in ids.items()}
        return {
            index: token if token.content in special else replace(token, special=False, normalized=True)
            for index, token in tokens.items()
        }


def _made_special(value: Any) -> Any:
    return value | {"special": True} if isinstance(value, dict) and "content" in value else value
