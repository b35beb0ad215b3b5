"""What an encoder's logits mean."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tercel.files import read_json


@dataclass(frozen=True)
class Classification:
    label: str
    """The likeliest."""
    score: float
    scores: dict[str, float]
    """Of every label, in the model's order."""
    logits: list[float]
    token: str | None = None
    """If the model labels tokens: which one, as its vocabulary spells it."""


@dataclass(frozen=True)
class Ranked:
    index: int
    """Among the documents."""
    score: float
    """From 0 to 1."""
    logit: float


class Labels:
    """Scores are as in transformers' pipelines: a softmax, or for one label or independent ones a sigmoid."""

    def __init__(self, folder: Path, count: int) -> None:
        config = read_json(folder / "config.json")
        names = config.get("id2label") or {}
        self.names = [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]
        self._problem = config.get("problem_type")

    def classify(self, logits: list[float], token: str | None = None) -> Classification:
        if self._problem == "regression":
            scores = logits
        elif self._problem == "multi_label_classification" or len(logits) == 1:
            scores = [_sigmoid(logit) for logit in logits]
        else:
            scores = _softmax(logits)
        best = logits.index(max(logits))
        return Classification(
            self.names[best], scores[best], dict(zip(self.names, scores, strict=True)), logits, token
        )


def rank(logits: Sequence[Sequence[float]]) -> list[Ranked]:
    """Best first. Of two labels, the second means relevant."""
    margins = [row[0] if len(row) == 1 else row[1] - row[0] for row in logits]
    return sorted(
        (Ranked(index, _sigmoid(margin), margin) for index, margin in enumerate(margins)),
        key=lambda ranked: -ranked.logit,
    )


def _sigmoid(logit: float) -> float:
    return _softmax([logit, 0])[0]


def _softmax(logits: Sequence[float]) -> list[float]:
    best = max(logits)
    weights = [math.exp(logit - best) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]
