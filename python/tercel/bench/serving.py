"""Loads a server that has OpenAI's API, and times what its clients see."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
import numpy as np
import uvloop

from tercel.bench.report import Report, Row
from tercel.errors import Error, first_line

_WORDS = "the of and to in is it on as at by for was are but not you all can had her his one our out".split()  # noqa: SIM905


@dataclass(frozen=True)
class Target:
    url: str
    model: str | None
    api_key: str | None
    chat: bool


@dataclass(frozen=True)
class Load:
    clients: list[int]
    requests: int
    prefix: int
    context: int
    tokens: int
    interrupt: int


@dataclass
class _Timing:
    sent: float = 0
    chunks: list[float] = field(default_factory=list)
    """When each one with text came."""
    usage: dict[str, int] = field(default_factory=dict)
    answering: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def tokens(self) -> int:
        return self.usage.get("completion_tokens") or len(self.chunks)


def run(target: Target, load: Load, say: Callable[[str], None]) -> Report:
    try:
        return uvloop.run(_run(target, load, say))
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        raise Error(f"cannot load {target.url}: {first_line(error)}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"{target.url} does not answer as OpenAI's API does: {first_line(error)}") from error


async def _run(target: Target, load: Load, say: Callable[[str], None]) -> Report:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=600),
        headers={"Authorization": f"Bearer {target.api_key}"} if target.api_key else {},
    ) as session:
        client = _Client(session, target, load.prefix)
        await client.find_model()
        report = Report(
            {
                "model": client.model,
                "words in a prompt": load.prefix + load.context,
                "tokens in an answer": load.tokens,
            }
        )
        for clients in load.clients:
            say(f"Timing {clients} at once")
            warm_up = [client.ask(client.body(8, 16), _Timing()) for _ in range(clients)]
            await asyncio.gather(*warm_up)
            report.rows.append(await _measure(client, load, clients))
        return report


class _Client:
    def __init__(self, session: aiohttp.ClientSession, target: Target, prefix: int) -> None:
        self.model = target.model
        self._prefix = random.choices(_WORDS, k=prefix)
        self._session = session
        self._chat = target.chat
        url = target.url.rstrip("/") if "://" in target.url else f"http://{target.url.rstrip('/')}"
        self._url = url if url.count("/") > 2 else f"{url}/v1"

    async def find_model(self) -> None:
        if self.model is None:
            async with self._session.get(f"{self._url}/models") as response:
                await _check(response)
                self.model = (await response.json())["data"][0]["id"]

    def body(self, words: int, tokens: int) -> bytes:
        text = " ".join(self._prefix + random.choices(_WORDS, k=words))  # no cache can know the rest
        prompt = {"messages": [{"role": "user", "content": text}]} if self._chat else {"prompt": text}
        options = {"max_tokens": tokens, "temperature": 1, "ignore_eos": True}
        return msgspec.json.encode(
            {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
            | prompt
            | options
        )

    async def ask(self, body: bytes, timing: _Timing) -> None:
        url = f"{self._url}/{'chat/' if self._chat else ''}completions"
        timing.sent = time.perf_counter()
        async with self._session.post(
            url, data=body, headers={"Content-Type": "application/json"}
        ) as response:
            await _check(response)
            rest = b""
            async for data in response.content.iter_any():
                now = time.perf_counter()
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        _record(msgspec.json.decode(line[5:]), now, timing)
        timing.chunks = timing.chunks or [time.perf_counter()]
        timing.answering.set()


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise Error(f"the server answers {response.status}: {(await response.text(errors='replace'))[:300]}")


def _record(chunk: Any, now: float, timing: _Timing) -> None:
    if "error" in chunk:
        raise Error(f"the server reports {str(chunk['error'])[:300]}")
    timing.usage = chunk.get("usage") or timing.usage
    for choice in chunk["choices"]:
        delta = choice.get("delta") or {}
        if choice.get("text") or delta.get("content") or delta.get("reasoning_content"):
            timing.chunks.append(now)
            timing.answering.set()


async def _measure(client: _Client, load: Load, clients: int) -> Row:
    timings = [[_Timing() for _ in range(load.requests)] for _ in range(clients)]
    long = _Timing()

    async def ask_in_turn(bodies: list[bytes], mine: list[_Timing]) -> None:
        for body, timing in zip(bodies, mine, strict=True):
            await client.ask(body, timing)

    async def interrupt(body: bytes) -> None:
        for mine in timings:
            await mine[0].answering.wait()
        await asyncio.sleep(0.1)
        await client.ask(body, long)

    work = [ask_in_turn([client.body(load.context, load.tokens) for _ in mine], mine) for mine in timings]
    await asyncio.gather(*work, *([interrupt(client.body(load.interrupt, 1))] if load.interrupt else []))
    every = list(itertools.chain(*timings))
    row = _summarize(every, clients)
    if load.interrupt:
        pairs = itertools.chain(*(itertools.pairwise(timing.chunks) for timing in every))
        gaps = [end - start for start, end in pairs if end > long.sent and start < long.chunks[0]]
        row |= {
            "long prompt ms": (long.chunks[0] - long.sent) * 1000,
            "worst gap meanwhile": max(gaps) * 1000 if gaps else None,
        }
    return row


def _summarize(timings: list[_Timing], clients: int) -> Row:
    seconds = max(timing.chunks[-1] for timing in timings) - min(timing.sent for timing in timings)
    row: Row = {
        "clients": clients,
        "requests/s": len(timings) / seconds,
        "prompt tokens/s": sum(timing.usage.get("prompt_tokens", 0) for timing in timings) / seconds,
        "generated tokens/s": sum(timing.tokens for timing in timings) / seconds,
        "while all stream": _full_speed(timings, clients),
    }
    for name, times in {
        "first ms": [timing.chunks[0] - timing.sent for timing in timings],
        "gap ms": np.concatenate([np.diff(timing.chunks) for timing in timings]).tolist(),
        "whole ms": [timing.chunks[-1] - timing.sent for timing in timings],
    }.items():
        row |= {
            f"{name} p{rank}": float(np.percentile(times, rank)) * 1000 if times else None
            for rank in (50, 99)
        }
    return row


def _full_speed(timings: list[_Timing], clients: int) -> float | None:
    """Tokens a second while no client waits for its first: what `tercel bench generate` measures."""
    edges = sorted(
        [(timing.chunks[0], 1) for timing in timings] + [(timing.chunks[-1], -1) for timing in timings]
    )
    streaming = itertools.accumulate(change for _, change in edges)
    spans = [
        (start, end)
        for ((start, _), (end, _)), count in zip(itertools.pairwise(edges), streaming, strict=False)
        if count == clients
    ]
    seconds = sum(end - start for start, end in spans)
    if not seconds:
        return None
    chunks = [
        np.diff(np.searchsorted(timing.chunks, spans, side="right")).sum()
        * timing.tokens
        / len(timing.chunks)
        for timing in timings
    ]
    return float(sum(chunks) / seconds)
