import json
import os
import shutil
import subprocess
import sys

import pytest
from servers import Server
from tercel import LLM


def tercel(*arguments, stdin="", **environment):
    command = [sys.executable, "-m", "tercel", *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=300, env=os.environ | environment
    )


def test_generate_answers_from_the_cache_when_offline(real_model):
    real_model()
    result = tercel(
        "generate", "--prompt", "What is the capital of France?", "--max-tokens", 7, HF_HUB_OFFLINE="1"
    )
    assert (result.returncode, result.stdout) == (0, "The capital of France is Paris.\n")
    assert "7 written at" in result.stderr


def test_generate_continues_standard_input(real_model):
    result = tercel(
        "generate", real_model(), "--raw", "--prompt", "-", "--stop", "7", stdin="\ufeff1, 2, 3, 4,"
    )
    assert result.stdout == " 5, 6, \n"


def test_chat_remembers_until_it_is_cleared(real_model):
    result = tercel("chat", real_model(), "--max-tokens", 4, stdin="Hi\nHi\n/clear\nHi\n")
    first, second, third = (int(line[1:].split()[0]) for line in result.stderr.splitlines() if line[0] == "[")
    assert first == third < second


@pytest.mark.parametrize("option", [{"min_p": 0.5}, {"repetition_penalty": 9}, {"stop": "e"}], ids=str)
def test_both_commands_sample_as_python_does(real_model, option):
    question, usual = "Say hello four times.", {"temperature": 1.5, "seed": 1, "max_tokens": 16}
    llm = LLM(real_model(), "cpu")
    messages = [{"role": "user", "content": question}]
    expected = llm.chat(messages, **usual, **option).text
    assert expected != llm.chat(messages, **usual).text
    flags = [
        "--device=cpu",
        *(f"--{name.replace('_', '-')}={value}" for name, value in (usual | option).items()),
    ]
    assert tercel("generate", real_model(), "--prompt", question, *flags).stdout == expected + "\n"
    assert tercel("chat", real_model(), *flags, stdin=question).stdout == expected + "\n"


def test_info_says_why_a_device_is_unavailable():
    lines = tercel("info").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["Tercel", "cpu", "cuda", "rocm", "auto"]
    assert all("GiB free" in line or "unavailable: " in line for line in lines[1:4])


def test_bench_times_a_config_alone(make_tiny):
    folder = make_tiny(
        quantization_config={"quant_method": "gptq", "group_size": 32}, max_position_embeddings=4096
    )
    (folder / "model.safetensors").unlink()
    result = tercel(
        "bench",
        "generate",
        folder,
        "--random",
        "--context",
        20,
        "--tokens",
        8,
        "--streams",
        3,
        "--no-peers",
        "--json",
    )
    report = json.loads(result.stdout)
    assert "int4" in report["setting"]["engine"]
    assert [row["streams"] for row in report["rows"] if row["generated tokens/s"] > 0] == [3, 3]
    assert [path.name for path in folder.iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no tokenizer.json"),
        (["--device", "tpu\x1b[2J\n"], "unknown device"),
        (["--cache-size", "900TiB"], "out of memory"),
    ],
)
def test_an_error_is_one_line(tiny, arguments, cause):
    result = tercel("generate", tiny, "--prompt", "Hi", *arguments)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in line
    assert line.isprintable()


@pytest.mark.parametrize("route", [[], ["--chat"]])
def test_bench_serve(byte_server, route):
    result = tercel(
        "bench",
        "serve",
        byte_server.url,
        *route,
        "--clients=3",
        "--requests=2",
        "--context=9",
        "--tokens=50",
        "--interrupt=20",
        "--json",
    )
    [row] = json.loads(result.stdout)["rows"]
    assert row["generated tokens/s"] == pytest.approx(50 * row["requests/s"])
    assert 0 < row["first ms p50"] <= row["first ms p99"] <= row["whole ms p99"]
    assert "404" in tercel("bench", "serve", byte_server.url, "--model=other").stderr


def test_bench_embed(real_model):
    folder = real_model("sentence-transformers/all-MiniLM-L6-v2")
    [row] = json.loads(tercel("bench", "embed", folder, "--count=3", "--no-peers", "--json").stdout)["rows"]
    assert row["engine"] == "Tercel"
    assert row["ms"] > 0
    assert "limit is 256" in tercel("bench", "embed", folder, "--length=300").stderr


def test_serving_random_weights_needs_only_a_config(tiny):
    (tiny / "model.safetensors").unlink()
    with Server(tiny, "--random") as server:
        answer = server.complete("it is", max_tokens=5)
    # So small a vocabulary has no room for words, so each character of the prompt is a token.
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 5)
    assert answer.choices[0].text


def test_notes_stay_out_of_the_results_when_standard_error_is_closed(tiny_bert):
    command = [sys.executable, "-m", "tercel", "embed", tiny_bert, "-"]
    result = subprocess.run(command, input=b"a\n", stdout=subprocess.PIPE, preexec_fn=lambda: os.close(2))
    assert json.loads(result.stdout)["line"] == 1


def given_bytes(command, model, data):
    options = ["--max-tokens=4", *{"generate": ["--prompt=-"], "chat": [], "perplexity": ["-"]}[command]]
    words = [sys.executable, "-m", "tercel", command, model, *options]
    return subprocess.run(words, input=data, capture_output=True, timeout=300)


@pytest.mark.parametrize("command", ["generate", "chat", "perplexity"])
def test_text_is_read_as_people_save_it_or_refused(byte_model, command):
    expected = given_bytes(command, byte_model, "Café?\n".encode())
    assert (expected.returncode, bool(expected.stdout)) == (0, True)
    assert given_bytes(command, byte_model, "Café?\r\n".encode("utf-16")).stdout == expected.stdout
    where = "line 1 of standard input" if command == "chat" else "standard input"
    nul = f"{where} holds a NUL: it is not text"
    invalid = (
        f"{where} is not valid UTF-8"
        if command == "chat"
        else f"cannot read {where}: 'utf-8' codec can't decode byte 0xff in position 0: invalid start byte"
    )
    for data, cause in {
        b"\xff\n": invalid,
        b"Hi\0\0": nul,
    }.items():
        result = given_bytes(command, byte_model, data)
        assert (result.returncode, result.stderr.decode().splitlines()[-1]) == (1, f"tercel: {cause}")


def test_a_model_with_no_chat_template_says_so(byte_model, tmp_path):
    shutil.copytree(
        byte_model, tmp_path / "plain", ignore=shutil.ignore_patterns("*.jinja", "tokenizer_config.json")
    )
    assert (
        "no chat template" in tercel("generate", tmp_path / "plain", "--prompt=Hi", "--max-tokens=1").stderr
    )


def test_serve_refuses_options_for_the_other_kind_of_model(byte_model, tiny_bert):
    for model, flag, value, advice in [
        (tiny_bert, "--cache-size", "1GiB", "is an encoder"),
        (tiny_bert, "--max-context", 16, "--max-length"),
        (tiny_bert, "--step-tokens", 16, "--batch-tokens"),
        (byte_model, "--too-long", "cut", "generates text"),
        (byte_model, "--max-length", 16, "--max-context"),
        (byte_model, "--batch-tokens", 16, "--step-tokens"),
    ]:
        message = tercel("serve", model, "--port=0", flag, value).stderr
        assert message.startswith(f"tercel: {flag} does not apply")
        assert advice in message


def test_the_version_and_the_summaries_are_whole():
    assert tercel("--version").stdout == tercel("info").stdout.splitlines(keepends=True)[0]
    assert "..." not in tercel("--help", COLUMNS="80").stdout.partition("Commands:")[2]
