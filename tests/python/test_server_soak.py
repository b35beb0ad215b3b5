"""A short soak by default. `--soak-requests 1000000` or `--soak-seconds 300` makes a long one."""

import asyncio
import itertools
import re
import time
from pathlib import Path

import aiohttp
import uvloop
from adapters import projections_in, write_adapter
from checkpoints import tensors_in
from servers import Server, eventually
from traffic import ADAPTERS, KINDS, Traffic

CLIENTS = 48
ROUNDS = 10


def resident_bytes(process):
    """With those of its workers."""
    folder = Path(f"/proc/{process}")
    children = " ".join(each.read_text() for each in folder.glob("task/*/children")).split()
    own = re.search(r"RssAnon:\s+(\d+)", (folder / "status").read_text())
    return (1024 * int(own[1]) if own else 0) + sum(map(resident_bytes, children))


def test_a_soak_loses_nothing_and_keeps_nothing(byte_model, tmp_path, device, request):
    requests, seconds = map(request.config.getoption, ["--soak-requests", "--soak-seconds"])
    options = [f"--device={device}", "--threads=1"]
    for seed, name in enumerate(ADAPTERS):
        write_adapter(tmp_path / name, projections_in(tensors_in(byte_model)), seed)
        options.append(f"--adapter={name}={tmp_path / name}")
    numbers, memory = itertools.count(), []

    def one_round():
        end = time.monotonic() + seconds / ROUNDS
        yield from itertools.islice(numbers, requests // ROUNDS)
        while time.monotonic() < end:
            yield next(numbers)

    async def soak(server):
        async with aiohttp.ClientSession(server.url) as session:
            traffic = Traffic(session, sample_every=11 if requests <= 10_000 and not seconds else 101)
            await traffic.fill_word_caches()
            for _ in range(ROUNDS):
                await traffic.run(one_round(), CLIENTS)
                memory.append(resident_bytes(server.process.pid))
            return traffic

    async def alone(server, sample):
        async with aiohttp.ClientSession(server.url) as session:
            return {number: await Traffic(session, 1).send(number) for number in sample}

    cache = "512KiB" if device == "cpu" else "256KiB"
    with Server(
        byte_model, *options, f"--cache-size={cache}", "--max-batch=24", "--draft-tokens=3"
    ) as server:
        traffic = uvloop.run(soak(server))
        eventually(server.is_idle)
        counts = {
            name: server.metric(f"{name}_total")
            for name in ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens")
        }
    sent = next(numbers)
    print(f"{sent} requests, of which {len(traffic.sample)} are compared: {counts}")
    print("Resident MB after each round:", [round(size / 1e6, 1) for size in memory])
    assert min(counts.values()) > 0
    assert traffic.outcomes.total() == sent and traffic.outcomes.keys() == set(KINDS)
    assert not [line for line in server.log if " 500 " in line]
    with Server(byte_model, *options, "--cache-size=4MiB", "--speculate=off", "--no-prefix-cache") as server:
        assert asyncio.run(alone(server, traffic.sample)) == traffic.sample
    assert memory[-1] - memory[ROUNDS // 2] < 3e6
