"""Gives constrained replies their masks, from worker processes that a grammar may overrun without harm.

A new grammar is first tried out in a worker of its own. One that passes then runs in a lane, among others.
"""

import asyncio
import contextlib
import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import msgspec

from tercel import _native
from tercel.confinement import Workers
from tercel.errors import Error, InvalidArgument
from tercel.prompts.tokenizer import Tokenizer
from tercel.server.constraints import Constraint
from tercel.server.lane_messages import MAX_BYTES, MAX_SECONDS
from tercel.server.lanes import Lanes, TriedGrammar, refusal_of
from tercel.server.refusal import Refusal

MAX_CONSTRAINT_BYTES = 1 << 20
MAX_WAIT_SECONDS = 1
_MOST_TRIALS = 2
_KEPT_TRIALS = 256


@dataclass(frozen=True)
class Guidance:
    """A constraint that is known to work."""

    follow: Callable[[Callable[[Refusal], None]], contextlib.AbstractContextManager[_native.Constraint]]
    """Sets up the masks of one reply, given what to call if its grammar fails on the way."""
    end_tokens: Sequence[int] = ()
    """For a model that has none, those that llguidance chose."""


def allowing(tokens: Sequence[int]) -> Guidance:
    mask = bytearray(max(tokens) // 8 + 1)
    for token in set(tokens):
        mask[token // 8] |= 1 << token % 8
    constraint = _native.Constraint.fixed(bytes(mask))
    return Guidance(lambda _: contextlib.nullcontext(constraint))


class Guides:
    def __init__(self, tokenizer: Tokenizer, engine: _native.Engine, capacity: int) -> None:
        """The workers' set-up takes a second or so, and goes on while the server starts."""
        self._workers: Workers | None = None
        if (source := tokenizer.source()) is None:
            return
        model = engine.model
        size = max([model.known_tokens, *(token.id + 1 for token in tokenizer.added_tokens)])
        self._workers = workers = Workers("tercel.server.matchers:Matchers", source, size, model.end_tokens)
        workers.start()
        spare_processors = max(_native.available_processors() - 1, 1)  # one is left for the other requests
        self._trials = ThreadPoolExecutor(min(_MOST_TRIALS, spare_processors), "grammar-trials")
        self._passed: OrderedDict[bytes, tuple[bytes, list[int]]] = OrderedDict()
        self._set_up = float("inf")
        self._lanes = Lanes(workers, engine, size, capacity)

    async def prepare(self, constraint: Constraint) -> Guidance:
        """Refuses a constraint that cannot be enforced."""
        field, encoded = constraint.field, msgspec.json.encode(constraint)
        try:
            if self._workers is None:
                raise InvalidArgument("the model has no tokenizer.json")
            if len(encoded) > MAX_CONSTRAINT_BYTES:
                raise InvalidArgument(f"it is larger than the limit of {MAX_CONSTRAINT_BYTES} bytes")
            key = hashlib.sha256(encoded).digest()
            trial = self._passed.pop(key, None)
            if trial is None:
                trying = self._trials.submit(self._try_out, self._workers, encoded, key, time.monotonic())
                trial = await asyncio.wrap_future(trying)
        except Error as error:
            raise refusal_of(field, error) from error
        self._passed[key] = trial
        first_mask, end_tokens = trial
        if len(self._passed) > _KEPT_TRIALS:
            self._passed.popitem(last=False)
        return Guidance(partial(self._lanes.follow, TriedGrammar(field, encoded, first_mask)), end_tokens)

    def _try_out(
        self, workers: Workers, constraint: bytes, key: bytes, asked: float
    ) -> tuple[bytes, list[int]]:
        if trial := self._passed.get(key):  # the same request came just before
            return trial
        if time.monotonic() - max(asked, self._set_up) > MAX_WAIT_SECONDS:
            raise Refusal(
                "too many new grammars are waiting: try again soon", status=429, code="rate_limit_exceeded"
            )
        with workers.borrow(MAX_BYTES) as worker:
            self._set_up = min(self._set_up, time.monotonic())
            result: tuple[bytes, list[int]] = worker.call(MAX_SECONDS, "try_out", constraint)
        return result
