"""Loads a server that has OpenAI's API, and times what its clients see."""

import asyncio
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tercel.bench.client import Client, Target, Timing, with_client
from tercel.bench.report import Report, Row

_WORDS = "the of and to in is it on as at by for was are but not you all can had her his one our out".split()  # noqa: SIM905


@dataclass(frozen=True)
class Load:
    clients: list[int]
    requests: int
    prefix: int
    context: int
    tokens: int
    interrupt: int


def run(target: Target, load: Load, say: Callable[[str], None]) -> Report:
    async def measure_all(client: Client) -> Report:
        words = load.prefix + load.context
        report = Report(
            {"model": client.model, "words in a prompt": words, "tokens in an answer": load.tokens}
        )
        prefix = random.choices(_WORDS, k=load.prefix)

        def body(words: int, tokens: int) -> bytes:
            text = " ".join(prefix + random.choices(_WORDS, k=words))  # no cache can know the rest
            return client.body(text, {"max_tokens": tokens, "temperature": 1, "ignore_eos": True})

        for clients in load.clients:
            say(f"Timing {clients} at once")
            await asyncio.gather(*(client.ask(body(8, 16), Timing()) for _ in range(clients)))  # a warm-up
            report.rows.append(await _measure(client, body, load, clients))
        return report

    return with_client(target, measure_all)


async def _measure(client: Client, body: Callable[[int, int], bytes], load: Load, clients: int) -> Row:
    timings = [[Timing() for _ in range(load.requests)] for _ in range(clients)]
    long = Timing()

    async def ask_in_turn(bodies: list[bytes], mine: list[Timing]) -> None:
        for each, timing in zip(bodies, mine, strict=True):
            await client.ask(each, timing)

    async def interrupt(long_body: bytes) -> None:
        for mine in timings:
            await mine[0].answering.wait()
        await asyncio.sleep(0.1)
        await client.ask(long_body, long)

    work = [ask_in_turn([body(load.context, load.tokens) for _ in mine], mine) for mine in timings]
    await asyncio.gather(*work, *([interrupt(body(load.interrupt, 1))] if load.interrupt else []))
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


def _summarize(timings: list[Timing], clients: int) -> Row:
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


def _full_speed(timings: list[Timing], clients: int) -> float | None:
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
