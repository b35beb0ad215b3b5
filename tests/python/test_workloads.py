"""`tercel bench serve --work`: what each kind of workload sends, and the figure that it gives."""

import asyncio
import json

import pytest
from servers import Server
from tercel.bench import workloads
from test_cli import tercel


class SteadyServer:
    """Stands for a client. By its own clock, a request takes 10 s and then 0.01 s for each token."""

    def __init__(self):
        self.requests = []

    def body(self, prompt, options):
        return {"prompt": prompt, **options}

    async def ask(self, body, timing):
        self.requests.append(body)
        timing.ended = 10 + body["max_tokens"] / 100
        timing.usage = {"completion_tokens": body["max_tokens"]}


def measure(name):
    server = SteadyServer()
    return asyncio.run(workloads.WORKLOADS[name].measure(server)), server.requests


def test_a_decode_figure_leaves_out_the_prefill():
    rate, requests = measure("decode_64_shared_8k")
    assert rate == pytest.approx(64 * 100)
    sizes = [(len(each["prompt"]), each["max_tokens"]) for each in requests]
    assert sizes == [(8192 + 16, 32)] * 64 + [(8192 + 64, 32)] * 64 + [(8192 + 64, 288)] * 64
    assert len({tuple(each["prompt"][:8192]) for each in requests}) == 1
    assert len({tuple(each["prompt"][8192:]) for each in requests}) == len(requests)


def test_a_prefill_figure_counts_the_prompts():
    rate, requests = measure("prompt_32x2048")
    assert (rate, len(requests)) == (pytest.approx(32 * 2048 / 10.01), 32)


def test_json_runs_on_a_config_alone(make_tiny):
    """The tokenizer that `--random` makes up must be able to spell JSON."""
    folder = make_tiny(vocab_size=40_000, max_position_embeddings=1024)
    with Server(folder, "--random", "--threads=1", "--cache-size=64MiB") as server:
        options = workloads.WORKLOADS["json_1"].options
        answer = server.fetch("/v1/completions", {"prompt": "the cat ran", "max_tokens": 288, **options}).data
        assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (3, 288)
        people = json.loads(answer["choices"][0]["text"].rpartition('}, {"name": ')[0] + "}]")
        assert all(person.keys() == {"name", "age"} for person in people)

        result = tercel("bench", "serve", server.url, "--work=prompt_30k", "--work=prompt_128", "--json")
        too_long, short = json.loads(result.stdout)["rows"]
        assert (short["work"], short["tokens/s"] > 0) == ("prompt_128", True)
        assert (too_long["tokens/s"], result.returncode) == (None, 1)
        assert "prompt_30k failed: the server answers 400" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["--work=fast"], "no work 'fast'"), (["--work=all", "--tokens=9"], "--tokens")]
)
def test_a_wrong_option_is_refused_before_any_request(byte_server, arguments, cause):
    assert cause in tercel("bench", "serve", byte_server.url, *arguments).stderr
