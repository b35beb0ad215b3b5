"""What the server needs of a model, whatever its kind."""

import abc
import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry

from tercel.errors import Error
from tercel.server import bodies
from tercel.server.exchange import Exchange
from tercel.server.gate import Route
from tercel.server.refusal import Json, Refusal

T = TypeVar("T")

MAX_WAITING_BYTES = 128 << 20
"""Of all the large bodies that are arriving, or that wait to be parsed."""


class Service(abc.ABC):
    def __init__(
        self, names: Sequence[str], max_length: int, large_body_bytes: int, adapters: Sequence[str] = ()
    ) -> None:
        """Larger bodies take turns on one thread, which bounds their memory and spares the other threads."""
        self.names = names
        self._large_body_bytes = large_body_bytes
        self._large_body_thread = ThreadPoolExecutor(1, "large-bodies")
        self._large_bodies: dict[Exchange, int] = {}
        self.registry = CollectorRegistry()
        card = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "tercel",
            "max_model_len": max_length,
        }
        self._cards = {name: {"id": name, **card} for name in names}
        self._cards |= {name: {"id": name, **card, "parent": names[0]} for name in adapters if name}

    def routes(self) -> dict[str, Route]:
        return {"/v1/models": Route("GET", self._list_models), "/v1/models/*": Route("GET", self._show_model)}

    @abc.abstractmethod
    def start(self, on_error: Callable[[], None]) -> None:
        """Is called on the event loop, and calls `on_error` there whenever the engine reports one."""

    @abc.abstractmethod
    def failure(self) -> str | None:
        """What went wrong, if the device has failed."""

    @abc.abstractmethod
    def abandon(self, why: Refusal) -> None:
        """Ends the requests in progress."""

    def route(self, work: Callable[[Json], Json]) -> Route:
        """One that answers a body with a body, and needs nothing of the event loop."""

        async def handle(exchange: Exchange) -> None:
            await exchange.reply(await self.digest(exchange, work))

        return Route("POST", handle)

    async def digest(self, exchange: Exchange, work: Callable[[Json], T]) -> T:
        """Reads the body, and works on it in another thread, so that no stream has to wait."""

        def count(size: int) -> None:
            if size > self._large_body_bytes:
                self._large_bodies[exchange] = size
                if sum(self._large_bodies.values()) > MAX_WAITING_BYTES:
                    message = "too many large bodies are waiting: try again soon"
                    raise Refusal(message, status=429, code="rate_limit_exceeded")

        try:
            data = await exchange.read(count)
            threads = self._large_body_thread if exchange in self._large_bodies else None
            return await asyncio.get_running_loop().run_in_executor(threads, self._digest, data, work)
        finally:
            self._large_bodies.pop(exchange, None)

    def _digest(self, data: bytes, work: Callable[[Json], T]) -> T:
        body = bodies.parse(data)
        if not isinstance(body, dict):
            raise Refusal("the body must be a JSON object")
        self._check_name(body.get("model") or self.names[0])
        try:
            return work(body)
        except Error as error:
            subject = str(error).partition(" ")[0]
            is_field = subject.partition(".")[0] in body
            raise Refusal(str(error), param=subject if is_field else None) from error

    def _check_name(self, name: Any) -> None:
        if not isinstance(name, str):
            raise Refusal("model must be a string", param="model")
        if name not in self._cards:
            raise Refusal(
                f"this server has the model {self.names[0]!r}, and not {name[:200]!r}: see /v1/models",
                status=404,
                param="model",
                code="model_not_found",
            )

    async def _list_models(self, exchange: Exchange) -> None:
        await exchange.reply({"object": "list", "data": list(self._cards.values())})

    async def _show_model(self, exchange: Exchange) -> None:
        name = exchange.request.path.removeprefix("/v1/models/")
        self._check_name(name)
        await exchange.reply(self._cards[name])
