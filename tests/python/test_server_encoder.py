import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tercel
from conftest import MINI_LM, RERANKER, is_available
from servers import Server, eventually
from test_cli import tercel as run_tercel

TEXTS = ["A falcon stoops.", "你好 🦅", "The stock market fell."]
LONG = "word " * 600


@pytest.fixture(scope="module")
def embedder(real_model):
    with Server(real_model(MINI_LM), "--device=cpu") as server:
        yield server


@pytest.fixture(scope="module")
def reranker(real_model):
    with Server(real_model(RERANKER), "--device=cpu") as server:
        yield server


def embed(server, texts, **options):
    return np.array(
        [item.embedding for item in server.client.embeddings.create(model="m", input=texts, **options).data],
        np.float32,
    )


def test_embeddings_in_every_form(embedder, real_model):
    encoder = tercel.Encoder(real_model(MINI_LM), "cpu")
    expected = encoder.embed(TEXTS)
    assert np.array_equal(embed(embedder, TEXTS), expected)  # the client asks for base64
    assert np.array_equal(embed(embedder, TEXTS[0], encoding_format="float"), expected[:1])
    assert np.array_equal(embed(embedder, TEXTS, dimensions=8), encoder.embed(TEXTS, dimensions=8))
    hello = [101, 7592, 102]
    assert np.array_equal(embed(embedder, hello), encoder.embed(["hello"]))
    answer = embedder.client.embeddings.create(model="m", input=[hello, hello])
    assert (answer.object, answer.usage.prompt_tokens, [item.index for item in answer.data]) == (
        "list",
        6,
        [0, 1],
    )
    assert not [line for line in embedder.log if "falcon" in line]


def test_a_long_text_is_refused_unless_it_may_be_cut(embedder):
    with pytest.raises(openai.BadRequestError) as caught:
        embed(embedder, ["a", LONG])
    assert caught.value.code == "context_length_exceeded"
    for option in {"truncate": True}, {"truncate_prompt_tokens": -1}:
        answer = embedder.fetch("/v1/embeddings", {"input": ["a", LONG]} | option).data
        assert [item.get("truncated") for item in answer["data"]] == [None, True]
        assert answer["usage"]["total_tokens"] == 3 + 256


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("embeddings", {}, "input"),
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": ["a", ""]}, "empty"),
        ("embeddings", {"input": [[]]}, "empty"),
        ("embeddings", {"input": ["a"] * 2049}, "2048"),
        ("embeddings", {"input": [1, "a"]}, "only texts"),
        ("embeddings", {"input": ["a", 1]}, "only texts"),
        ("embeddings", {"input": [30522]}, "token 30522"),
        ("embeddings", {"input": "a", "dimensions": 999}, "dimensions"),
        ("embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ("embeddings", {"input": "a", "add_special_tokens": False}, "add_special_tokens"),
        ("embeddings", {"input": "a b c", "truncate_prompt_tokens": 4}, "cannot be honoured"),
        (
            "embeddings",
            {"input": LONG, "truncate": True, "truncation_direction": "Left"},
            "cannot be honoured",
        ),
        ("rerank", {"query": "a", "documents": ["b"]}, "cannot rerank"),
    ],
)
def test_bad_requests(embedder, path, body, message):
    response = embedder.fetch(f"/v1/{path}", body)
    assert response.status == 400
    assert message in response.data["error"]["message"]


def test_reranking_in_both_dialects(reranker, real_model):
    query = "What does a falcon do?"
    expected = tercel.Encoder(real_model(RERANKER), "cpu").rerank(query, TEXTS[::-1])
    body = {"query": query, "documents": [TEXTS[2], {"text": TEXTS[1]}, TEXTS[0]], "top_n": 1}
    assert reranker.fetch("/v1/rerank", body).data["results"] == [
        {"index": 2, "relevance_score": expected[0].score, "document": {"text": TEXTS[0]}}
    ]
    answer = reranker.fetch("/rerank", {"query": query, "texts": TEXTS[::-1], "raw_scores": True}).data
    assert answer == [{"index": each.index, "score": each.logit} for each in expected]
    assert reranker.fetch("/v2/rerank", {"query": LONG, "documents": [LONG]}).data["results"][0]["truncated"]
    assert (
        reranker.fetch("/v1/rerank", body | {"max_tokens_per_doc": 99, "truncate_prompt_tokens": 99}).status
        == 200
    )
    for bad in (
        {"documents": None},
        {"query": "a" * 5000, "documents": ["b"] * 2048},
    ):
        assert reranker.fetch("/v1/rerank", body | bad).status == 400


def test_requests_share_passes_and_get_their_own_vectors(embedder, real_model):
    requests = [[f"request {i}, text {j}" for j in range(1 + i % 3)] for i in range(60)]
    before = embedder.metric("tercel:passes_total")
    with ThreadPoolExecutor(30) as pool:
        slow = pool.submit(embed, embedder, ["word " * 250] * 8)  # so that the others have to wait together
        eventually(lambda: embedder.metric("tercel:passes_total") > before)
        answers = list(pool.map(lambda texts: embed(embedder, texts), requests))
    assert len(slow.result()) == 8
    assert embedder.metric("tercel:passes_total") - before < len(requests)
    encoder = tercel.Encoder(real_model(MINI_LM), "cpu")
    assert all(
        np.array_equal(answer, encoder.embed(texts)) for answer, texts in zip(answers, requests, strict=True)
    )


def test_a_large_request_holds_up_no_other_and_ends_with_its_client(embedder):
    before = embedder.metric("prompt_tokens_total")
    data = json.dumps({"input": ["word " * 250] * 2048}).encode()
    with socket.create_connection(embedder.address) as connection:
        connection.sendall(
            b"POST /v1/embeddings HTTP/1.1\r\nHost: [::1]\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
        )
        eventually(lambda: embedder.metric("num_requests_waiting"))
        assert embed(embedder, "small").shape == (1, 384)
    eventually(lambda: not embedder.metric("num_requests_waiting"))
    assert embedder.metric("prompt_tokens_total") - before < 250 * 1024


def test_a_device_fault_ends_the_server(tiny_bert, tmp_path):
    if not is_available("emulated-nvidia"):
        pytest.skip("the emulator is built with the C++ tests")
    fuse = tmp_path / "fault"
    with Server(tiny_bert, "--device=emulated-nvidia", TERCEL_EMULATED_FAULT=str(fuse)) as server:
        assert embed(server, "a").shape == (1, 16)
        fuse.touch()
        assert server.fetch("/v1/embeddings", {"input": "a"}).status == 500
        assert server.fetch("/health").status == 503
        assert server.wait() == 1


def test_the_limits_have_the_names_that_they_have_in_python(tiny_bert):
    with Server(tiny_bert, "--device=cpu", "--max-length=8", "--batch-tokens=128") as server:
        answer = server.fetch("/v1/embeddings", {"input": LONG, "truncate": True}).data
    assert answer["usage"]["total_tokens"] == 8
    assert "batch_tokens is 0" in run_tercel("serve", tiny_bert, "--port=0", "--batch-tokens=0").stderr
