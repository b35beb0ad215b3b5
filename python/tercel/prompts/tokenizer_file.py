"""A tokenizer.json that can be edited without parsing its vocabulary, which is nearly all of its bytes."""

import contextlib
import json
from pathlib import Path
from typing import Any

from tercel.caching import cached_property
from tercel.errors import CheckpointError
from tercel.hub.files import parse_json
from tercel.prompts.tokenizer_settings import AddedToken

_VOCABULARY = '"vocab":'
_STAGES = {"added_tokens", "normalizer", "pre_tokenizer", "post_processor", "decoder", "model"}


class TokenizerFile:
    def __init__(self, text: str, path: Path) -> None:
        self.path = path
        self._text = text
        # The tokenizers library writes the model last, and the model's options before its vocabulary.
        head, _, self._tail = text.partition(_VOCABULARY)
        self.parts: dict[str, Any] = {}
        """The file's object, to be read and edited. The model's vocabulary and merges may be left out."""
        with contextlib.suppress(CheckpointError):
            self.parts = parse_json(head + _VOCABULARY + "null}}", path)
        if not self.parts.keys() >= _STAGES or list(self.parts)[-1] != "model":
            self.parts, self._tail = parse_json(text, path), ""
        if not isinstance(self.parts.get("model"), dict):
            raise CheckpointError(f"{path} has no model")

    def text(self) -> str:
        """With the edits."""
        if not self._tail:
            return json.dumps(self.parts)
        options = {key: value for key, value in self.parts["model"].items() if key != "vocab"}
        stages = {key: value for key, value in self.parts.items() if key != "model"}  # an edit may add one
        head = json.dumps(stages | {"model": options | {"vocab": None}})
        return head.removesuffix(" null}}") + self._tail

    @property
    def added_tokens(self) -> list[AddedToken]:
        entries = self.parts.get("added_tokens") or []
        return [AddedToken.parse(entry, f"{self.path}: added_tokens") for entry in entries]

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """The model's own, without added tokens. It is slow to read."""
        tokens = (parse_json(self._text, self.path) if self._tail else self.parts)["model"].get("vocab")
        return tokens if isinstance(tokens, dict) else {entry[0]: i for i, entry in enumerate(tokens)}

    def stages(self, part: str) -> list[dict[str, Any]]:
        """Those of a normalizer, a pre-tokenizer or a decoder, which may be one or a sequence."""
        if not (stage := self.parts.get(part)):
            return []
        return list(stage[part.replace("_", "") + "s"]) if stage.get("type") == "Sequence" else [stage]
