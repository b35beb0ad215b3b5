"""Keeps constrained replies in worker processes, which a grammar may overrun without harm.

A *lane* is one worker, and the memory that it shares with the engine. Tokens and masks pass through that
memory alone. The event loop only tells the worker when a reply begins or ends, and hears when a grammar
fails. If a grammar ends the worker, its request fails, and the other replies are replayed in a new one.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgspec

from tercel import _native
from tercel.confinement import Overrun, Workers
from tercel.errors import Error, InvalidArgument
from tercel.server.lane_messages import MAX_BYTES, MAX_SECONDS, Closing, Failure, Opening, to_line
from tercel.server.refusal import Refusal

_LANE_BYTES = 2 * MAX_BYTES
_MOST_LANES = 12


@dataclass(frozen=True)
class TriedGrammar:
    """A constraint that has passed its trial."""

    field: str
    encoded: bytes
    first_mask: bytes


@dataclass(eq=False)
class _Reply:
    number: int
    slot: int
    grammar: TriedGrammar
    constraint: _native.Constraint
    on_failure: Callable[[Refusal], None]
    is_suspect: bool = False
    """A worker has already died while it ran this reply's grammar."""


class Lanes:
    """Only the event loop may call it."""

    def __init__(self, workers: Workers, engine: _native.Engine, tokens: int, capacity: int) -> None:
        """For masks of so many `tokens`, and up to `capacity` replies at once."""
        # A mask takes from microseconds to milliseconds, so a step's masks need most of the processors.
        count = min(max(_native.available_processors() * 3 // 4, 2), _MOST_LANES)
        slots, mask_bytes = -(-capacity // count), -(-tokens // 32) * 4
        spawner = ThreadPoolExecutor(1, "lanes")
        self._lanes = [_Lane(workers, spawner, engine, slots, mask_bytes) for _ in range(count)]
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def follow(
        self, grammar: TriedGrammar, on_failure: Callable[[Refusal], None]
    ) -> Iterator[_native.Constraint]:
        """The constraint for one reply, which must have ended or been cancelled by the time of leaving."""
        lane = min(self._lanes, key=lambda lane: lane.load)
        reply = lane.open(next(self._numbers) % (2**32 - 1) + 1, grammar, on_failure)
        try:
            yield reply.constraint
        finally:
            lane.close(reply)


class _Lane:
    def __init__(
        self,
        workers: Workers,
        spawner: ThreadPoolExecutor,
        engine: _native.Engine,
        slots: int,
        mask_bytes: int,
    ) -> None:
        self._workers = workers
        self._spawner = spawner
        self._shape = slots, mask_bytes
        self._channel = _native.MaskChannel(engine, slots, mask_bytes)
        self._free_slots = list(reversed(range(slots)))
        self._replies: dict[int, _Reply] = {}
        self._changed: asyncio.Queue[_Reply] = asyncio.Queue()
        self._supervisor: asyncio.Task[None] | None = None

    @property
    def load(self) -> int:
        return self._shape[0] - len(self._free_slots)

    def open(self, number: int, grammar: TriedGrammar, on_failure: Callable[[Refusal], None]) -> _Reply:
        slot = self._free_slots.pop()
        constraint = self._channel.constraint(slot, number, grammar.first_mask)
        reply = self._replies[number] = _Reply(number, slot, grammar, constraint, on_failure)
        self._changed.put_nowait(reply)
        if self._supervisor is None or self._supervisor.done():
            self._supervisor = asyncio.create_task(self._supervise())
        return reply

    def close(self, reply: _Reply) -> None:
        self._free_slots.append(reply.slot)
        if self._replies.pop(reply.number, None):
            self._changed.put_nowait(reply)

    async def _supervise(self) -> None:
        """Runs one worker after another, until one dies with no reply left to replay."""
        while self._replies:
            try:
                await self._run_worker()
            except (Error, OSError) as error:
                for reply in list(self._replies.values()):
                    self._fail(reply, error)
            else:
                self._blame()

    async def _run_worker(self) -> None:
        """Returns when the worker has died."""
        self._changed = asyncio.Queue()
        for reply in sorted(self._replies.values(), key=lambda reply: not reply.is_suspect):
            self._changed.put_nowait(reply)
        loop = asyncio.get_running_loop()
        worker = await loop.run_in_executor(
            self._spawner, self._workers.spawn, _LANE_BYTES + self._channel.size
        )
        link = worker.hand_over("serve_lane", self._channel.descriptors, *self._shape)
        reader, writer = await asyncio.open_unix_connection(sock=link)
        telling = asyncio.create_task(self._tell_changes(writer))
        try:
            with contextlib.suppress(ConnectionError):
                while (line := await reader.readline()).endswith(b"\n"):
                    failure = msgspec.json.decode(line, type=Failure)
                    if failed := self._replies.get(failure.reply):
                        self._fail(failed, InvalidArgument(failure.error))
        finally:
            telling.cancel()
            writer.close()

    async def _tell_changes(self, writer: asyncio.StreamWriter) -> None:
        """One at a time, or the choices of a large constraint would each leave a copy in the buffer."""
        with contextlib.suppress(ConnectionError):
            while (reply := await self._changed.get()) and not writer.is_closing():
                if reply.number in self._replies:
                    tokens = self._channel.tokens_of(reply.constraint)
                    encoded = msgspec.Raw(reply.grammar.encoded)
                    writer.write(to_line(Opening(reply.number, reply.slot, tokens, encoded)))
                else:
                    writer.write(to_line(Closing(reply.number)))
                await writer.drain()

    def _blame(self) -> None:
        """A reply that had company gets a second chance, since the others may have used up the memory."""
        number = self._channel.take_suspect()
        for reply in [each for each in self._replies.values() if number in (each.number, 0)]:
            if number and (reply.is_suspect or len(self._replies) == 1):
                self._fail(reply, Overrun())
            elif reply.is_suspect:
                self._fail(reply, Error("its worker keeps being killed"))
            reply.is_suspect = True

    def _fail(self, reply: _Reply, error: Exception) -> None:
        del self._replies[reply.number]
        reply.on_failure(refusal_of(reply.grammar.field, error))


def refusal_of(field: str, error: Exception) -> Refusal:
    """What to tell the client whose constraint, in this field of its request, met an error."""
    if isinstance(error, Overrun):
        limits = f"{MAX_SECONDS} s, {MAX_BYTES >> 20} MiB or its stack"
        return Refusal(f"{field} is too complex: its grammar passed the limit of {limits}", param=field)
    if isinstance(error, InvalidArgument):
        return Refusal(f"{field} cannot be enforced: {error}", param=field)
    return Refusal(f"{field} cannot be enforced now: {error}", status=503)
