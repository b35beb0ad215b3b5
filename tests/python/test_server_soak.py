import asyncio
import json
import random
from collections import Counter

import aiohttp
import tercel
from servers import Server, eventually

REQUESTS = 10_000
CLIENTS = 48
ROUNDS = 5
SHARED = "A start that is long enough to fill a page of the cache, and so to be shared. "
MALFORMED = [
    b"{",
    b"[" * 999,
    b'{"prompt": [9999]}',
    b'{"prompt": "a", "logit_bias": {"9999": 1}}',
    b'{"prompt": "a", "guided_regex": "("}',
]


class Soak:
    def __init__(self, session, llm):
        self.session = session
        self.llm = llm
        self.outcomes = Counter()
        self.answers = []

    async def run(self, numbers):
        async def client():
            for number in numbers:
                kind = [self.malformed, self.cancelled, self.constrained, *[self.ordinary] * 7][number % 10]
                await kind(number, random.Random(number))
                self.outcomes[kind.__name__] += 1

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def malformed(self, number, chance):
        async with self.session.post("/v1/completions", data=chance.choice(MALFORMED)) as response:
            assert response.status == 400

    async def cancelled(self, number, chance):
        body = {
            "prompt": str(number),
            "max_tokens": 900,
            "ignore_eos": True,
            "n": 2,
            "stream": chance.random() < 0.5,
        }
        asking = asyncio.ensure_future(self.ask("/v1/completions", body))
        await asyncio.sleep(chance.random() * 0.05)
        asking.cancel()

    async def constrained(self, number, chance):
        body = {"prompt": "a", "guided_choice": [f"#{number}"], "stream": chance.random() < 0.5}
        assert await self.ask("/v1/completions", body) == f"#{number}"

    async def ordinary(self, number, chance):
        prompt = SHARED * chance.randrange(3) + f"{number} " * chance.randrange(1, 20)
        options = {
            "seed": number,
            "temperature": 1,
            "max_tokens": chance.randrange(1, 40),
            "frequency_penalty": chance.randrange(2),
        }
        body = options | {"stream": chance.random() < 0.5}
        if chance.random() < 0.5:
            messages, variables = [{"role": "user", "content": prompt}], {"enable_thinking": False}
            text = await self.ask(
                "/v1/chat/completions", body | {"messages": messages, "chat_template_kwargs": variables}
            )
            self.answers.append((self.llm.tokenize(messages, template_variables=variables), options, text))
        else:
            self.answers.append(
                (prompt, options, await self.ask("/v1/completions", body | {"prompt": prompt}))
            )

    async def ask(self, path, body):
        async with self.session.post(path, json=body) as response:
            assert response.status == 200
            data = await response.text()
        if body["stream"]:
            *chunks, done, _ = (event.removeprefix("data: ") for event in data.split("\n\n"))
            assert done == "[DONE]"
        choices = [json.loads(chunk)["choices"][0] for chunk in (chunks if body["stream"] else [data])]
        assert choices[-1]["finish_reason"] in ("stop", "length")
        return "".join(
            choice.get("text") or (choice.get("delta") or choice.get("message", {})).get("content", "")
            for choice in choices
        )


def test_a_soak_loses_nothing_and_keeps_nothing(byte_model):
    llm = tercel.LLM(byte_model, device="cpu", threads=1, prefix_cache=False)
    memory = []

    async def soak():
        async with aiohttp.ClientSession(server.url) as session:
            soak = Soak(session, llm)
            for start in range(0, REQUESTS, REQUESTS // ROUNDS):
                await soak.run(iter(range(start, start + REQUESTS // ROUNDS)))
                memory.append(server.metric("process_resident_memory_bytes"))
            return soak

    with Server(byte_model, "--device=cpu", "--threads=2", "--cache-size=512KiB", "--max-batch=24") as server:
        result = asyncio.run(soak())
        eventually(server.is_idle)
        assert server.metric("num_preemptions_total") > 0
        assert server.metric("prefix_cache_hits_total") > 0
    assert result.outcomes == {"malformed": 1000, "cancelled": 1000, "constrained": 1000, "ordinary": 7000}
    for prompt, options, text in result.answers:
        assert text == llm.generate(prompt, **options).text
    print("Resident MB after each round:", [round(size / 1e6, 1) for size in memory])
    assert memory[-1] - memory[1] < 3e6  # 500 bytes a request
