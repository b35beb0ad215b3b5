"""Mixed requests for a server of the byte model, in all its protocols. Each follows from its number alone."""

import asyncio
import json
import random
import re
from collections import Counter

COMPLETIONS, CHAT, RESPONSES, MESSAGES = (
    f"/v1/{name}" for name in ("completions", "chat/completions", "responses", "messages")
)
ADAPTERS = ["first", "second"]
KINDS = ["malformed", "cancelled", "constrained", "speculated", "adapted", "continued", *["ordinary"] * 4]
_SHARED = "A start that is long enough to fill a page of the cache, and so to be shared. "
_FAULTS = [{"top_p": 7}, {"seed": "x"}, {"top_k": []}, {"logit_bias": {"9999": 1}}, {"guided_regex": "("}]


def request_for(number):
    """Its kind, its path and its body, which is bytes if it is not even JSON."""
    chance = random.Random(number)
    kind = KINDS[number % len(KINDS)]
    path = RESPONSES if kind == "continued" else chance.choice([COMPLETIONS, CHAT, RESPONSES, MESSAGES])
    prompt = _SHARED * chance.randrange(3) + f"{_spelled(number)} " * chance.randrange(1, 12)
    tokens = 900 if kind == "cancelled" else 40 if kind == "constrained" else chance.randrange(1, 24)
    body = {"model": "m", "seed": number, "temperature": 1, "stream": chance.random() < 0.5}
    body |= {
        COMPLETIONS: {"prompt": prompt, "max_tokens": tokens, "frequency_penalty": chance.randrange(2)},
        CHAT: {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": tokens,
            "reasoning_effort": "none",
        },
        RESPONSES: {
            "input": prompt,
            "max_output_tokens": tokens,
            "reasoning": {"effort": "none"},
            "store": kind == "continued",
        },
        MESSAGES: {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": tokens,
            "thinking": {"type": "disabled"},
        },
    }[path]
    if kind == "malformed":
        body = chance.choice([b"{", b"[" * 999, b"{}", *(body | fault for fault in _FAULTS)])
    elif kind == "constrained":
        body |= _constraint(path, _forced_value(number))
    elif kind == "speculated":  # greedy random weights repeat themselves
        body |= {"temperature": 0}
        if path == CHAT:
            body["prediction"] = {"type": "content", "content": prompt}
    elif kind == "adapted":
        body["model"] = chance.choice(ADAPTERS)
    elif kind == "continued":
        body["stream"] = False
    return kind, path, body


def _spelled(number):
    """In words of two digits, of which there are few.

    llguidance remembers thousands of words in each worker. With many words, those caches would still be
    filling at the end, and would hide a small leak.
    """
    return ",".join(re.findall(r"\d\d?", str(number)))


def _forced_value(number):
    """Most grammars have come before, and some are new."""
    return f"#{_spelled(number if number % 7 == 0 else number % 300)}"


def _constraint(path, value):
    schema = {
        "type": "object",
        "properties": {"n": {"const": value}},
        "required": ["n"],
        "additionalProperties": False,
    }
    named = {"name": "n", "schema": schema}
    if path == RESPONSES:
        return {"text": {"format": {"type": "json_schema"} | named}}
    if path == MESSAGES:
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


class Traffic:
    """Every request is checked as far as it can be by itself, and the answers of a sample are kept."""

    def __init__(self, session, sample_every):
        self.outcomes = Counter()
        self.sample = {}
        self._session, self._sample_every = session, sample_every

    async def fill_word_caches(self):
        """The tokenizers library keeps up to 8 MB of words in each thread of the server.

        Continued conversations bring a few new words each, and would take minutes to fill those caches. The
        prompts here are short, because a long one would leave free heap in which a leak could hide.
        """
        starts = iter(range(0, 600_000, 100))

        async def client():
            for start in starts:
                prompt = " ".join(map(str, range(start, start + 100)))
                async with self._session.post("/tokenize", json={"prompt": prompt}) as response:
                    assert response.status == 200 and await response.read()

        await asyncio.gather(*(client() for _ in range(16)))

    async def run(self, numbers, clients):
        async def client():
            for number in numbers:
                text = await self.send(number)
                if text is not None and number % self._sample_every == 0:
                    self.sample[number] = text

        await asyncio.gather(*(client() for _ in range(clients)))

    async def send(self, number):
        kind, path, body = request_for(number)
        text = None
        if kind == "malformed":
            data = body if isinstance(body, bytes) else json.dumps(body)
            async with self._session.post(path, data=data) as response:
                assert response.status == 400 and (await response.json())["error"]["message"], number
        elif kind == "cancelled":
            asking = asyncio.ensure_future(self._ask(path, body))
            await asyncio.wait([asking], timeout=random.Random(number).random() * 0.02)
            asking.result() if asking.done() else asking.cancel()
        elif kind == "continued":
            first = (await self._ask(path, body))[0]["id"]
            text = _text_of(
                path, await self._ask(path, body | {"previous_response_id": first, "store": False})
            )
            async with self._session.delete(f"{path}/{first}") as response:
                assert response.status == 200, number
        else:
            text = _text_of(path, await self._ask(path, body))
        if kind == "constrained":
            assert json.loads(text) == {"n": _forced_value(number)}, number
        self.outcomes[kind] += 1
        return text

    async def _ask(self, path, body):
        """The events of a stream, or else the one whole answer."""
        async with self._session.post(path, json=body) as response:
            data = await response.read()
            assert response.status == 200, (path, body, data)
        if not body["stream"]:
            return [json.loads(data)]
        return [json.loads(line[6:]) for line in data.split(b"\n") if line.startswith(b"data: {")]


def _text_of(path, events):
    """An answer that was cut short fails here."""
    last = events[-1]
    if path == RESPONSES:
        whole = last.get("response", last)
        assert whole["status"] in ("completed", "incomplete"), last
        return "".join(part["text"] for item in whole["output"] for part in item.get("content", []))
    if path == MESSAGES:
        assert last["type"] == "message_stop" or last["stop_reason"], last
        blocks = last.get("content") or [event.get("delta", {}) for event in events]
        return "".join(block.get("text", "") for block in blocks)
    choices = [event["choices"][0] for event in events]
    assert choices[-1]["finish_reason"] in ("stop", "length"), last
    return "".join(
        each.get("text") or (each.get("delta") or each.get("message", {})).get("content") or ""
        for each in choices
    )
