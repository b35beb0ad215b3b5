"""Named loads that each give one figure, in tokens a second, so that servers can be compared.

Prompts are random token ids. Their length is thus exact for any tokenizer, and no prefix cache can help,
except with the prefix that a workload shares on purpose.
"""

import asyncio
import contextlib
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tercel.bench.client import Client, Target, Timing, with_client
from tercel.bench.report import Report
from tercel.errors import Error, InvalidArgument

Options = Mapping[str, object]

_IDS = range(1000, 30_000)  # ordinary tokens in any model's vocabulary
_SHORT_ANSWER, _LONG_ANSWER = 32, 288

# Each overrules what the model's generation_config.json may recommend.
_PLAIN: Options = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "ignore_eos": True}
_FILTERED: Options = {**_PLAIN, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
# No answer is long enough to close this list, so the schema itself rules out the end token.
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 200}
_JSON: Options = {**_PLAIN, "ignore_eos": False, "structured_outputs": {"json": _PEOPLE}}


@dataclass(frozen=True)
class _Wave:
    """Clients that start together. Each sends its requests one after another."""

    client: Client
    streams: int
    options: Options
    prefix: Sequence[int] = ()

    async def run(self, prompt: int, answer: int, turns: int = 1) -> tuple[float, int]:
        """The seconds from the first request to the last byte, and the tokens that were generated."""
        options = {**self.options, "max_tokens": answer}
        scripts = [
            [(self.client.body([*self.prefix, *_ids(prompt)], options), Timing()) for _ in range(turns)]
            for _ in range(self.streams)
        ]

        async def play(script: list[tuple[bytes, Timing]]) -> None:
            for body, timing in script:
                await self.client.ask(body, timing)

        await asyncio.gather(*map(play, scripts))
        timings = [timing for script in scripts for _, timing in script]
        seconds = max(timing.ended for timing in timings) - min(timing.sent for timing in timings)
        return seconds, sum(timing.tokens for timing in timings)


@dataclass(frozen=True)
class Decode:
    """Generated tokens a second. Short answers are subtracted from long ones, so that the prefill cancels."""

    streams: int
    prompt: int = 1024
    shared_prefix: int = 0
    options: Options = field(default_factory=lambda: _PLAIN)
    repeats: int = 1

    async def measure(self, client: Client) -> float:
        wave = _Wave(client, self.streams, self.options, _ids(self.shared_prefix))
        await wave.run(16, _SHORT_ANSWER)  # caches the prefix, compiles any grammar and opens the connections
        rates = []
        for _ in range(self.repeats):
            short_seconds, short_tokens = await wave.run(self.prompt, _SHORT_ANSWER)
            long_seconds, long_tokens = await wave.run(self.prompt, _LONG_ANSWER)
            if long_tokens <= short_tokens or long_seconds <= short_seconds:
                raise Error(
                    "long answers took no longer than short ones: the server is busy, or ends them early"
                )
            rates.append((long_tokens - short_tokens) / (long_seconds - short_seconds))
        return statistics.median(rates)


@dataclass(frozen=True)
class Prefill:
    """Prompt tokens a second, with answers of one token."""

    prompt: int
    streams: int = 1
    repeats: int = 1

    async def measure(self, client: Client) -> float:
        wave = _Wave(client, self.streams, _PLAIN)
        seconds = [(await wave.run(self.prompt, 1))[0] for _ in range(self.repeats)]
        return self.streams * self.prompt / statistics.median(seconds)


@dataclass(frozen=True)
class Mixed:
    """Generated tokens a second, counting the time of the prefills that interrupt them."""

    streams: int

    async def measure(self, client: Client) -> float:
        seconds, tokens = await _Wave(client, self.streams, _PLAIN).run(1024, 256, turns=2)
        return tokens / seconds


WORKLOADS: dict[str, Decode | Prefill | Mixed] = {
    "decode_1": Decode(1, repeats=3),
    "decode_4": Decode(4),
    "decode_16": Decode(16),
    "decode_64": Decode(64, repeats=2),
    "decode_1_qwen_sampling": Decode(1, options=_FILTERED),
    "decode_64_qwen_sampling": Decode(64, options=_FILTERED),
    "decode_1_at_30k": Decode(1, prompt=16, shared_prefix=30_000),
    "decode_64_shared_8k": Decode(64, prompt=64, shared_prefix=8192),
    "json_1": Decode(1, options=_JSON),
    "json_64": Decode(64, prompt=128, options=_JSON),
    "prompt_128": Prefill(128, repeats=5),
    "prompt_2048": Prefill(2048, repeats=5),
    "prompt_32x2048": Prefill(2048, streams=32),
    "prompt_30k": Prefill(30_000),
    "mixed_64": Mixed(64),
    "mixed_256": Mixed(256),
}


def run(target: Target, names: Sequence[str], say: Callable[[str], None]) -> Report:
    if unknown := set(names) - {"all", *WORKLOADS}:
        raise InvalidArgument(f"there is no work {min(unknown)!r}: expected all, {', '.join(WORKLOADS)}")

    async def measure_all(client: Client) -> Report:
        report = Report({"model": client.model})
        with contextlib.suppress(Error):  # a server with a short context needs no long warm-up
            await _Wave(client, 4, _PLAIN).run(2048, 8)
        for name in WORKLOADS if "all" in names else dict.fromkeys(names):
            try:
                rate = await WORKLOADS[name].measure(client)
            except Error as error:
                say(f"{name} failed: {error}")
                report.rows.append({"work": name, "tokens/s": None, "failure": str(error)})
            else:
                say(f"{name}: {rate:,.0f} tokens/s")
                report.rows.append({"work": name, "tokens/s": rate})
        return report

    return with_client(target, measure_all)


def _ids(count: int) -> list[int]:
    return random.choices(_IDS, k=count)
