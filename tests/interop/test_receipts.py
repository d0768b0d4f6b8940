"""A receipt says what the engine itself says of the same request."""

import pytest

from harness.compare import both_ways
from harness.requests import CHAT, ROUTES, STREAM_WITH_USAGE

every_route = pytest.mark.parametrize("route", ROUTES)
every_mode = pytest.mark.parametrize(
    "mode",
    [{}, {"stream": True}, STREAM_WITH_USAGE],
    ids=["blocking", "stream", "stream_with_usage"],
)


@every_route
@every_mode
def test_receipt_has_the_engines_counts_and_a_measured_latency(engine, gateway, route, mode):
    usage = engine.client.generate(**ROUTES[route]).body["usage"]
    reply = gateway.client.generate(**ROUTES[route], **mode)

    receipt = gateway.receipt(reply.request_id)
    assert gateway.receipts() == [receipt]
    assert (receipt["outcome"], receipt["status"], receipt["error"]) == ("ok", 200, None)
    assert (receipt["route"], receipt["stream"]) == (route, "stream" in mode)
    assert receipt["model"] == engine.model

    tokens, latency, speed = receipt["tokens"], receipt["latency"], receipt["speed"]
    assert tokens["input"] == usage["prompt_tokens"]
    assert tokens["output"] == speed["tokens"] == usage["completion_tokens"]
    assert tokens["source"] == "usage"
    assert latency["ttft_source"] == "gateway"
    assert 0 < latency["ttft_ms"] < latency["total_ms"]
    itl = latency["itl_ms"]
    assert 0 < itl["mean"] <= itl["max"]
    assert 0 <= itl["p50"] <= itl["p99"] <= itl["max"]
    assert speed["tokens_per_second"] == pytest.approx(1000 * speed["tokens"] / speed["ms"], 0.01)


@every_route
@every_mode
def test_llama_cpp_is_timed_by_its_own_timings(llama, llama_gateway, route, mode):
    llama.client.generate(**ROUTES[route])
    reply = llama_gateway.client.generate(**ROUTES[route], **mode)

    receipt, timings = llama_gateway.receipt(reply.request_id), reply.last("timings")
    assert receipt["flags"] == []
    assert receipt["tokens"]["cached_input"] == timings["cache_n"] > 0
    assert receipt["speed"]["method"] == "timings"
    assert receipt["speed"]["ms"] == pytest.approx(timings["predicted_ms"], abs=0.1)
    assert receipt["engine"]["decode_ms"] == pytest.approx(timings["predicted_ms"], abs=0.1)
    assert receipt["engine"]["prefill_ms"] == pytest.approx(timings["prompt_ms"], abs=0.1)


@every_route
@every_mode
def test_ollama_is_timed_by_the_wall_and_its_cache_is_unknown(ollama_gateway, route, mode):
    reply = ollama_gateway.client.generate(**ROUTES[route], **mode)

    receipt = ollama_gateway.receipt(reply.request_id)
    assert receipt["flags"] == ["cached_unknown"]
    assert receipt["tokens"]["cached_input"] is None
    assert receipt["speed"]["method"] == "usage_wall"
    assert receipt["speed"]["ms"] <= receipt["latency"]["total_ms"]


def test_headers_of_a_blocking_reply_agree_with_its_receipt(gateway):
    reply = gateway.client.generate(**CHAT)

    receipt = gateway.receipt(reply.request_id)
    assert reply.headers["x-tacho-method"] == receipt["speed"]["method"]
    for header, figure in {
        "x-tacho-ttft-ms": receipt["latency"]["ttft_ms"],
        "x-tacho-itl-ms": receipt["latency"]["itl_ms"]["mean"],
        "x-tacho-tokens-per-second": receipt["speed"]["tokens_per_second"],
    }.items():
        assert float(reply.headers[header]) == pytest.approx(figure, abs=0.1)


def test_one_token_has_no_itl_and_no_speed_from_timings(engine, gateway):
    _, reply = both_ways(engine, gateway, {**CHAT, "max_tokens": 1})

    receipt = gateway.receipt(reply.request_id)
    assert receipt["tokens"]["output"] == 1
    assert receipt["speed"]["method"] == "usage_wall"
    assert (receipt["latency"]["itl_ms"] or {}).get("mean") is None
