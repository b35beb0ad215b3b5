"""A client for OpenAI's API that records when each part of a streamed answer arrives."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp
import msgspec
import uvloop

from tercel.errors import Error, first_line

T = TypeVar("T")


@dataclass(frozen=True)
class Target:
    url: str
    models: Sequence[str]
    """Requests take them in turn. Without any, they go to the first that the server lists."""
    api_key: str | None
    chat: bool


@dataclass
class Timing:
    sent: float = 0
    chunks: list[float] = field(default_factory=list)
    """When each one with text came."""
    ended: float = 0
    usage: dict[str, int] = field(default_factory=dict)
    answering: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def tokens(self) -> int:
        return self.usage.get("completion_tokens") or len(self.chunks)


class Client:
    def __init__(self, session: aiohttp.ClientSession, target: Target) -> None:
        self._models = list(target.models)
        self._turns = itertools.count()
        self._session = session
        self._chat = target.chat
        url = target.url.rstrip("/") if "://" in target.url else f"http://{target.url.rstrip('/')}"
        self._url = url if url.count("/") > 2 else f"{url}/v1"

    @property
    def model(self) -> str:
        return ", ".join(self._models)

    async def find_model(self) -> None:
        if not self._models:
            async with self._session.get(f"{self._url}/models") as response:
                await _check(response)
                self._models = [(await response.json())["data"][0]["id"]]

    def body(self, prompt: str | list[int], options: Mapping[str, object]) -> bytes:
        """Callers make their bodies first, so that the time of doing so is not measured."""
        given = {"messages": [{"role": "user", "content": prompt}]} if self._chat else {"prompt": prompt}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        model = self._models[next(self._turns) % len(self._models)]
        return msgspec.json.encode({"model": model, **streaming, **given, **options})

    async def ask(self, body: bytes, timing: Timing) -> None:
        url = f"{self._url}/{'chat/' if self._chat else ''}completions"
        timing.sent = time.perf_counter()
        async with self._session.post(
            url, data=body, headers={"Content-Type": "application/json"}
        ) as response:
            await _check(response)
            rest = b""
            async for data in response.content.iter_any():
                timing.ended = time.perf_counter()
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        _record(msgspec.json.decode(line[5:]), timing)
        timing.chunks = timing.chunks or [time.perf_counter()]
        timing.answering.set()


def with_client(target: Target, work: Callable[[Client], Awaitable[T]]) -> T:
    """Runs `work` in an event loop of its own, and turns the server's failures into `Error`."""

    async def connected() -> T:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=600),
            headers={"Authorization": f"Bearer {target.api_key}"} if target.api_key else {},
        ) as session:
            client = Client(session, target)
            await client.find_model()
            return await work(client)

    try:
        return uvloop.run(connected())
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        raise Error(f"cannot load {target.url}: {first_line(error)}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"{target.url} does not answer as OpenAI's API does: {first_line(error)}") from error


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise Error(f"the server answers {response.status}: {(await response.text(errors='replace'))[:300]}")


def _record(chunk: Any, timing: Timing) -> None:
    if "error" in chunk:
        raise Error(f"the server reports {str(chunk['error'])[:300]}")
    timing.usage = chunk.get("usage") or timing.usage
    for choice in chunk["choices"]:
        delta = choice.get("delta") or {}
        if choice.get("text") or delta.get("content") or delta.get("reasoning_content"):
            timing.chunks.append(timing.ended)
            timing.answering.set()
