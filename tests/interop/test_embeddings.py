"""Embeddings and rerank: the engine's own reply, charged by its input count."""

import httpx2
import pytest

from harness.engines import LlamaCpp
from harness.gateway import Gateway

TEXTS = ["Bananas are yellow.", "Paris is the capital of France.", "Rust has no garbage collector."]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with LlamaCpp(tmp_path_factory.mktemp("embedder"), "--embeddings", "--pooling", "mean") as it:
        yield it


def assert_charged_for_input(receipt, route, usage):
    assert (receipt["outcome"], receipt["route"]) == ("ok", route)
    assert receipt["tokens"]["input"] == usage["prompt_tokens"] > 0
    assert receipt["tokens"]["source"] == "usage"
    assert not receipt["tokens"]["output"]
    assert receipt["latency"]["ttft_ms"] is None


@pytest.mark.parametrize("server", ["embedder", "ollama"])
@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings(request, tmp_path, server, encoding):
    engine = request.getfixturevalue(server)
    call = {"model": engine.model, "input": TEXTS, **encoding}
    direct = engine.client.sdk.embeddings.create(**call)
    with Gateway.before(engine, tmp_path) as gateway:
        response = gateway.client.sdk.embeddings.with_raw_response.create(**call)
        receipt = gateway.receipt(response.headers["x-tacho-request-id"])

    relayed = response.parse()
    assert relayed.usage == direct.usage
    assert [item.index for item in relayed.data] == [0, 1, 2]
    for ours, theirs in zip(relayed.data, direct.data, strict=True):
        # The rounding depends on which inputs the engine happens to batch together.
        assert ours.embedding == pytest.approx(theirs.embedding, abs=0.01)
    assert_charged_for_input(receipt, "/v1/embeddings", direct.usage.to_dict())


def test_rerank(tmp_path):
    call = {"model": "reranker", "query": "What is the capital of France?", "documents": TEXTS}
    with (
        LlamaCpp(tmp_path / "engine", "--rerank", model="reranker") as engine,
        Gateway.before(engine, tmp_path / "gateway") as gateway,
    ):
        direct, relayed = (
            server.client.sdk.post("/rerank", body=call, cast_to=httpx2.Response)
            for server in (engine, gateway)
        )
        receipt = gateway.receipt(relayed.headers["x-tacho-request-id"])

    assert relayed.json() == direct.json()
    best, *rest = relayed.json()["results"]
    assert "Paris" in TEXTS[best["index"]]
    assert all(best["relevance_score"] > other["relevance_score"] for other in rest)
    assert_charged_for_input(receipt, "/v1/rerank", direct.json()["usage"])
