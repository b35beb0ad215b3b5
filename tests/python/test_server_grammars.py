"""No schema, grammar or regex harms the server or its other requests."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from servers import Server, eventually
from test_server_faults import TEXT


def chain(link, length=5000):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"json": {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "integer"}}}}


HOSTILE = {
    "properties": chain(lambda rest: {"type": "object", "properties": {"a": rest}}),
    "all-of": chain(lambda rest: {"allOf": [rest, {"minimum": 0}]}),
    "doubling": chain(
        lambda rest: {"allOf": [{"anyOf": [rest, {"const": 1}]}, {"anyOf": [rest, {"const": 2}]}]}, 60
    ),
    "nested-regex": {"regex": "(" * 50_000 + "a" + ")" * 50_000},
    "repeated-regex": {"regex": "((a{1000}){1000}){1000}"},
    "nested-lark": {"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000},
    "terminals": {
        "grammar": "start: A0\n" + "".join(f'A{i}: "a" A{i + 1}\n' for i in range(30_000)) + 'A30000: "b"'
    },
    "nested-gbnf": {"grammar": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000},
    "choices": {"choice": [f"berth {i}" for i in range(200_000)]},
}


@pytest.fixture(scope="module")
def server(byte_model):
    with Server(byte_model, "--threads=1", "--cache-size=64MiB") as running:
        yield running


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_constraint_is_enforced_or_refused(server, name):
    response = server.fetch(TEXT, {"prompt": "a", "max_tokens": 4, "structured_outputs": HOSTILE[name]})
    assert response.status == 200 or response.data["error"]["param"] == "structured_outputs"
    assert server.complete("a", extra_body={"guided_choice": [name]}).choices[0].text == name


def test_a_grammar_that_explodes_midway_ends_only_its_own_request(server):
    """The others in its worker are replayed, and go on from where they were."""
    pattern = {"structured_outputs": {"regex": "([0-4][a-e]){200}"}}
    bomb = {"structured_outputs": {"grammar": "start: /[ab]/ /((c{1000}){1000}){1000}/"}}
    options = {"max_tokens": 4000, "seed": 1, "extra_body": pattern}
    expected = server.complete("a", **options).choices[0].text

    streams = [server.complete("a", stream=True, **options) for _ in range(4)]
    texts = [next(stream).choices[0].text for stream in streams]
    with pytest.raises(openai.BadRequestError, match=r"too complex|cannot be enforced"):
        server.complete("a", extra_body=bomb)
    for text, stream in zip(texts, streams, strict=True):
        assert text + "".join(chunk.choices[0].text for chunk in stream) == expected
    eventually(server.is_idle)


def test_a_crowd_of_slow_grammars_is_turned_away_while_plain_requests_go_on(server):
    def ask(number):
        slow = {"regex": f"((a{{1000}}){{1000}}){{{1000 + number}}}"}
        return server.fetch(TEXT, json.dumps({"prompt": "a", "structured_outputs": slow}).encode()).status

    with ThreadPoolExecutor(40) as pool:
        statuses = pool.map(ask, range(40))
        assert server.complete("a").choices
        assert set(statuses) == {400, 429}
