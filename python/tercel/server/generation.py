"""Runs orders in the engine, and brings their outputs to the event loop."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from tercel import _native
from tercel.server.gate import queue_is_full
from tercel.server.metrics import Metrics
from tercel.server.orders import Order
from tercel.server.refusal import Refusal

_UNFINISHED = _native.FinishReason.none


class Choice:
    """One of a request's answers."""

    def __init__(self, generation: "Generation", index: int) -> None:
        self.generation = generation
        self.index = index
        self.id = 0
        self.held = contextlib.ExitStack()
        """What its constraint holds until it ends."""
        self.whole = _native.Output()
        self.tokens = 0
        self.first_time = self.last_time = 0.0


class Generation:
    """An order in progress."""

    def __init__(self, engine: _native.Engine, order: Order, started: float) -> None:
        self.order = order
        self.started = started
        self.choices: list[Choice] = []
        self.unfinished = len(order.requests)
        self._engine = engine
        self._news: list[tuple[Choice, _native.Output]] = []
        self._refusal: Refusal | None = None
        self._changed = asyncio.Event()

    async def news(self) -> list[tuple[Choice, _native.Output]]:
        """Waits for the outputs since the last time; or, if the order does not stream, for the end."""
        await self._changed.wait()
        self._changed.clear()
        if self._refusal:
            raise self._refusal
        news, self._news = self._news, []
        return news

    def receive(self, choice: Choice, output: _native.Output, is_last: bool) -> None:
        choice.whole.append(output)
        self.unfinished -= is_last
        if self.order.form.stream:
            self._news.append((choice, output))
        if self._news or self.unfinished == 0:
            self._changed.set()

    def fail(self, refusal: Refusal) -> None:
        self._refusal = refusal
        self._changed.set()

    @property
    def has_more(self) -> bool:
        return self.unfinished > 0 or self._changed.is_set()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        for choice in self.choices:
            self._engine.set_paused(choice.id, True)
        yield
        for choice in self.choices:
            self._engine.set_paused(choice.id, False)


class Dispatcher:
    def __init__(
        self, engine: _native.Engine, metrics: Metrics, capacity: int, on_error: Callable[[], None]
    ) -> None:
        """`capacity` counts the choices that run and those that wait."""
        self._engine = engine
        self._metrics = metrics
        self._capacity = capacity
        self._on_error = on_error
        self._choices: dict[int, Choice] = {}
        self._outbox = _native.Outbox()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._outbox.fileno(), self._collect)

    @contextlib.contextmanager
    def run(self, order: Order, started: float) -> Iterator[Generation]:
        """Whatever is unfinished on leaving is cancelled."""
        if len(order.requests) > self._capacity:
            raise Refusal(f"there are more choices than the {self._capacity} that the queue holds", param="n")
        if len(self._choices) + len(order.requests) > self._capacity:
            raise queue_is_full()
        generation = Generation(self._engine, order, started)
        try:
            for index, request in enumerate(order.requests):
                choice = Choice(generation, index)
                generation.choices.append(choice)
                constraint = None
                if order.guidance:
                    constraint = choice.held.enter_context(order.guidance.follow(generation.fail))
                choice.id = self._engine.submit(request, self._outbox, True, constraint)
                self._choices[choice.id] = choice
            yield generation
        finally:
            for choice in generation.choices:
                if self._choices.pop(choice.id, None):
                    self._engine.cancel(choice.id)
                    self._metrics.ended(time.perf_counter() - started, choice.tokens, "abort")
                choice.held.close()
            generation.choices = []  # they point back to it, and should not wait for the collector

    def abandon(self, why: Refusal) -> None:
        for choice in self._choices.values():
            choice.generation.fail(why)

    def _collect(self) -> None:
        now = time.perf_counter()
        for output in self._outbox.take():
            if choice := self._choices.get(output.id):
                self._deliver(choice, output, now)

    def _deliver(self, choice: Choice, output: _native.Output, now: float) -> None:
        generation, tokens, reason = choice.generation, output.token_ids, output.finish_reason
        if reason is _native.FinishReason.error:
            generation.fail(Refusal(output.error, status=500))
            self._on_error()
        elif choice.first_time:
            self._metrics.continued(now - choice.last_time, len(tokens))
        else:
            choice.first_time = now
            self._metrics.began(
                now - generation.started, len(generation.order.prompt_of(choice.index).ids), output
            )
        choice.last_time = now
        choice.tokens += len(tokens)
        generation.receive(choice, output, reason is not _UNFINISHED)
        if reason is not _UNFINISHED:
            del self._choices[choice.id]
            self._metrics.ended(now - generation.started, choice.tokens, reason.name)
            choice.held.close()
