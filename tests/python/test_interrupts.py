"""Ctrl-C stops any command, with no traceback."""

import signal
import subprocess
import sys
import time

import pytest


def interrupt(arguments, module, delay, folder):
    """Sends the signal so long after that module is imported. Standard input stays open, and says nothing."""
    with subprocess.Popen(
        [sys.executable, "-X", "importtime", "-m", "tercel", *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        cwd=folder,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert any(line.split()[-1] == module for line in process.stderr)
            time.sleep(delay)
            process.send_signal(signal.SIGINT)
            status = process.wait(30)
        finally:
            process.kill()
        said = [line for line in process.stderr if not line.startswith("import time:")]
    assert status in (130, -signal.SIGINT), said
    assert not [line for line in said if "Traceback" in line or "KeyboardInterrupt" in line], said


def test_while_the_command_starts(tmp_path):
    interrupt(["generate", "--prompt=-"], "tercel._native", 0, tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "generate MODEL --prompt=-",
        "chat MODEL",
        "embed BERT - --output=vectors.npy",
        "perplexity MODEL long.txt",
        "bench generate MODEL --no-peers --repeats=10000",
        "bench attention --no-peers",
        "bench int4 --no-peers",
        "bench encode --no-peers",
    ],
)
def test_while_it_works(command, byte_model, tiny_bert, tmp_path):
    (tmp_path / "long.txt").write_text("Some text. " * 100_000)
    arguments = [{"MODEL": byte_model, "BERT": tiny_bert}.get(word, word) for word in command.split()]
    interrupt(arguments, "tercel.cli", 1, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["long.txt"]
