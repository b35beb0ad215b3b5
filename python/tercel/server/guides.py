"""Gives constrained replies their masks, from worker processes that a grammar may overrun without harm.

A new grammar is first tried out in a worker of its own. One that passes then runs in a *lane*: a worker that
holds many replies, and the thread that talks to it. If a grammar ends a lane's worker even so, its request
fails, and the other replies are replayed in a new worker.
"""

import asyncio
import contextlib
import hashlib
import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import msgspec

from tercel import _native
from tercel.confinement import Overrun, Worker, Workers
from tercel.errors import Error, InvalidArgument
from tercel.prompts.tokenizer import Tokenizer
from tercel.server.constraints import Constraint
from tercel.server.refusal import Refusal

MAX_CONSTRAINT_BYTES = 1 << 20
MAX_SECONDS = 0.5
"""Of CPU time, to compile a grammar or to compute one mask."""
MAX_WAIT_SECONDS = 1
MAX_BYTES = 256 << 20
_LANE_BYTES = 2 * MAX_BYTES
_MOST_TRIALS = 2
_MOST_LANES = 4
_KEPT_TRIALS = 256


class Guide(Protocol):
    def advance(self, tokens: Sequence[int], then: Callable[[bytes | Refusal], None]) -> None:
        """Takes the tokens generated since the last time. It may call `then` later, in another thread."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Guidance:
    """A constraint that is known to work."""

    first_mask: bytes
    new_guide: Callable[[], Guide]
    end_tokens: Sequence[int] = ()
    """For a model that has none, those that llguidance chose."""


def allowing(tokens: Sequence[int]) -> Guidance:
    mask = bytearray(max(tokens) // 8 + 1)
    for token in set(tokens):
        mask[token // 8] |= 1 << token % 8
    guide = _FixedGuide(bytes(mask))
    return Guidance(guide.mask, lambda: guide)


@dataclass
class _FixedGuide:
    mask: bytes

    def advance(self, tokens: Sequence[int], then: Callable[[bytes | Refusal], None]) -> None:
        then(self.mask)

    def close(self) -> None:
        pass


class Guides:
    def __init__(self, tokenizer: Tokenizer, model: _native.EngineInfo) -> None:
        """The workers' set-up takes a second or so, and goes on while the server starts."""
        self._workers: Workers | None = None
        if (source := tokenizer.source()) is None:
            return
        size = max([model.known_tokens, *(token.id + 1 for token in tokenizer.added_tokens)])
        self._workers = workers = Workers("tercel.server.matchers:Matchers", source, size, model.end_tokens)
        workers.start()
        spare_processors = max(_native.available_processors() - 1, 1)  # one is left for the other requests
        self._trials = ThreadPoolExecutor(min(_MOST_TRIALS, spare_processors), "grammar-trials")
        self._passed: OrderedDict[bytes, tuple[bytes, list[int]]] = OrderedDict()
        self._set_up = float("inf")
        self._lanes = itertools.cycle(
            [_Lane(workers) for _ in range(min(_MOST_LANES, _native.available_processors()))]
        )

    async def prepare(self, constraint: Constraint) -> Guidance:
        """Refuses a constraint that cannot be enforced."""
        field, encoded = constraint.field, msgspec.json.encode(constraint)
        with _naming(field):
            if self._workers is None:
                raise InvalidArgument("the model has no tokenizer.json")
            if len(encoded) > MAX_CONSTRAINT_BYTES:
                raise InvalidArgument(f"it is larger than the limit of {MAX_CONSTRAINT_BYTES} bytes")
            key = hashlib.sha256(encoded).digest()
            trial = self._passed.pop(key, None)
            if trial is None:
                trying = self._trials.submit(self._try_out, self._workers, encoded, key, time.monotonic())
                trial = await asyncio.wrap_future(trying)
        self._passed[key] = trial
        first_mask, end_tokens = trial
        if len(self._passed) > _KEPT_TRIALS:
            self._passed.popitem(last=False)
        return Guidance(first_mask, lambda: _GrammarGuide(next(self._lanes), field, encoded), end_tokens)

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


_Then = Callable[[bytes | Refusal], None]


class _Lane:
    def __init__(self, workers: Workers) -> None:
        self.thread = ThreadPoolExecutor(1, "masks")
        self._workers = workers
        self._worker: Worker | None = None
        self._waiting: deque[tuple[_GrammarGuide, Sequence[int], _Then]] = deque()

    def worker(self) -> Worker:
        if self._worker is None or not self._worker.is_alive:
            self._worker = self._workers.spawn(_LANE_BYTES)
        return self._worker

    def advance(self, guide: "_GrammarGuide", tokens: Sequence[int], then: _Then) -> None:
        self._waiting.append((guide, tokens, then))
        if len(self._waiting) == 1:
            self.thread.submit(self._advance_all)

    def _advance_all(self) -> None:
        """A step's replies share one call, since a round trip to the worker takes longer than most masks."""
        while batch := [self._waiting.popleft() for _ in range(len(self._waiting))]:
            hosted = {id(guide): tokens for guide, tokens, _ in batch if guide.is_hosted}
            masks: dict[int, bytes] = {}
            if self._worker and len(hosted) > 1:
                with contextlib.suppress(Overrun):  # each is then replayed by itself, which finds the culprit
                    masks = self._worker.call(MAX_SECONDS, "advance_all", hosted)
            for guide, tokens, then in batch:
                guide.tokens += tokens
                if not guide.is_closed:
                    then(masks.get(id(guide)) or guide.mask_after([] if id(guide) in masks else tokens))


class _GrammarGuide:
    """All but `advance` and `close` runs in the lane's thread."""

    def __init__(self, lane: _Lane, field: str, constraint: bytes) -> None:
        self.tokens: list[int] = []
        self.is_closed = False
        self._lane = lane
        self._field = field
        self._constraint = constraint
        self._host: Worker | None = None

    @property
    def is_hosted(self) -> bool:
        return self._host is not None and self._host.is_alive and not self.is_closed

    def advance(self, tokens: Sequence[int], then: _Then) -> None:
        self._lane.advance(self, tokens, then)

    def close(self) -> None:
        self.is_closed = True
        self._lane.thread.submit(self._close)

    def mask_after(self, latest: Sequence[int]) -> bytes | Refusal:
        """`latest` are the last of its tokens, which its worker has not seen."""
        try:
            with _naming(self._field):
                if self._host and self._host.is_alive:
                    return bytes(self._host.call(MAX_SECONDS, "advance", id(self), latest))
                self._host = self._lane.worker()
                return bytes(
                    self._host.call(2 * MAX_SECONDS, "open", id(self), self._constraint, self.tokens)
                )
        except Refusal as refusal:
            return refusal

    def _close(self) -> None:
        if self._host and self._host.is_alive:
            with contextlib.suppress(Overrun):
                self._host.call(MAX_SECONDS, "close", id(self))


@contextlib.contextmanager
def _naming(field: str) -> Iterator[None]:
    try:
        yield
    except Overrun:
        limits = f"{MAX_SECONDS} s, {MAX_BYTES >> 20} MiB or its stack"
        raise Refusal(
            f"{field} is too complex: its grammar passed the limit of {limits}", param=field
        ) from None
    except InvalidArgument as error:
        raise Refusal(f"{field} cannot be enforced: {error}", param=field) from error
    except Error as error:
        raise Refusal(f"{field} cannot be enforced now: {error}", status=503) from error
