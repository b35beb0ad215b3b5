"""Generation by llama.cpp on a CPU, with its own benchmark, from the same GGUF file."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

from tercel.errors import Error

PROGRAM = "llama-batched-bench"


def can_run(model: Path) -> bool:
    return model.is_file() and shutil.which(PROGRAM) is not None


def time(file: Path, threads: int, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
    """It is timed without sampling, and with whichever attention is faster."""
    streams, context = len(prompts), len(prompts[0])
    options = {"-m": file, "-t": threads, "-c": streams * (context + tokens + 256), "-ngl": 0}
    options |= {"-npl": streams, "-npp": context, "-ntg": tokens, "--output-format": "jsonl"}
    words = [word for pair in options.items() for word in pair]
    results = [
        json.loads(line)
        for flash in ("on", "off")
        for line in _call(PROGRAM, *words, "-fa", flash).splitlines()
        if line.startswith("{")
    ]
    return max(each["speed_pp"] for each in results), max(each["speed_tg"] for each in results)


def _call(*words: object) -> str:
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode < 0:  # what it last wrote is then beside the point
        raise Error(f"{words[0]} was ended by a signal: {signal.strsignal(-done.returncode)}")
    if done.returncode > 0:
        raise Error(f"{words[0]} failed: {done.stderr[-400:].strip()}")
    return done.stdout
