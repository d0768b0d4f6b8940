"""What Tacho says of llama.cpp's performance agrees with what llama.cpp says of itself."""

import json
import re

import httpx2
import pytest

from harness.engines import CONTEXT_TOKENS, SLOTS, TACHO, LlamaCpp
from harness.gateway import Gateway, upstreams_config
from harness.process import PATIENCE_S, run
from harness.requests import STREAM_WITH_USAGE, exactly

OFTEN = '[telemetry]\nscrape_interval = "100ms"\n'


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    with LlamaCpp(tmp_path_factory.mktemp("counting"), "--metrics") as it:
        yield it


@pytest.fixture
def gateway(counting, tmp_path):
    with Gateway.configured(OFTEN + upstreams_config(llama=counting), tmp_path / "gateway") as it:
        yield it


def counter(engine, name):
    text = httpx2.get(f"{engine.url}/metrics", timeout=PATIENCE_S).text
    return float(re.search(rf"^llamacpp:{name} (\S+)$", text, re.MULTILINE)[1])


def telemetry_when(gateway, what, holds):
    def look():
        telemetry = gateway.upstreams()["llama"]["telemetry"]
        return telemetry if telemetry and holds(telemetry) else None

    return gateway.wait_for(what, look)


def compared(gateway, tokens):
    """The telemetry, once the engine has been seen to make so many since it was first read."""
    return telemetry_when(
        gateway,
        f"a comparison of {tokens} tokens",
        lambda it: it["comparison"] and it["comparison"]["engine_output_tokens"] >= tokens,
    )


def totals(telemetry):
    names = ("engine", "ledger", "unmetered")
    return tuple(telemetry["comparison"][f"{name}_output_tokens"] for name in names)


def tacho(gateway, *arguments):
    return run([TACHO, *arguments, "--data-dir", gateway.data_dir])


def test_the_engines_own_figures(counting, gateway):
    compared(gateway, 0)
    gateway.client.generate(**exactly(8))
    telemetry = compared(gateway, 8)

    assert telemetry["output_tokens"] == counter(counting, "tokens_predicted_total")
    assert (telemetry["slots"], telemetry["context"]) == (SLOTS, CONTEXT_TOKENS)
    assert (telemetry["running"], telemetry["waiting"]) == (0, 0)
    assert (telemetry["error"], telemetry["restarts"]) == (None, 0)
    assert (telemetry["ttft_ms"], telemetry["draft"]) == (None, None)


def test_only_what_went_round_the_gateway_is_unmetered(counting, gateway):
    compared(gateway, 0)
    gateway.client.generate(**exactly(9))
    gateway.client.generate(**exactly(11), **STREAM_WITH_USAGE)
    assert totals(compared(gateway, 20)) == (20, 20, 0)

    counting.client.generate(**exactly(7))
    assert totals(compared(gateway, 27)) == (27, 20, 7)

    gateway.client.generate(**exactly(5))
    assert totals(compared(gateway, 32)) == (32, 25, 7)


def test_an_engine_without_metrics_names_the_flag(llama, tmp_path):
    with Gateway.configured(OFTEN + upstreams_config(llama=llama), tmp_path / "gateway") as gateway:
        telemetry = telemetry_when(gateway, "advice", lambda it: "--metrics" in (it["error"] or ""))

    assert (telemetry["slots"], telemetry["output_tokens"]) == (SLOTS, None)


def test_the_envelope_spans_the_engines_timings(gateway):
    replies = [gateway.client.generate(**exactly(n), **STREAM_WITH_USAGE) for n in (6, 8, 10)]
    speeds = sorted(it.last("timings")["predicted_per_second"] for it in replies)
    ttfts = sorted(it["latency"]["ttft_ms"] for it in gateway.receipts())

    (envelope,) = json.loads(tacho(gateway, "envelope", "--json"))["data"]

    (decode,) = envelope["decode"]
    ranks = ("min", "p50", "max")
    assert (envelope["model"], envelope["upstream"], envelope["requests"]) == ("smol", "llama", 3)
    assert decode["method"] == "timings"
    assert [decode["tokens_per_second"][it] for it in ranks] == pytest.approx(speeds, abs=0.01)
    assert [envelope["ttft_ms"][it] for it in ranks] == ttfts
    assert "timings" in tacho(gateway, "envelope")


def test_a_benchmark_agrees_with_the_engine_and_is_charged_to_nobody(counting, gateway):
    compared(gateway, 0)
    seconds_before = counter(counting, "tokens_predicted_seconds_total")

    result = json.loads(tacho(gateway, "bench", "--max-tokens", "12", "--json"))

    tokens = result["tokens"]
    assert totals(compared(gateway, tokens)) == (tokens, tokens, 0)
    seconds = counter(counting, "tokens_predicted_seconds_total") - seconds_before
    assert result["method"] == "timings"
    # The engine's counter is in whole milliseconds.
    assert result["ms"] == pytest.approx(seconds * 1000, abs=2)
    assert result["tokens_per_second"] == pytest.approx(tokens * 1000 / result["ms"], abs=0.01)
    assert json.loads(tacho(gateway, "bench", "--list", "--json"))["data"] == [result]
    assert gateway.receipts() == []


def test_a_sweep_counts_what_a_gateway_meters(gateway):
    size = ["--concurrency", "1,2", "--rounds", "2", "--prompt-words", "8", "--max-tokens", "6"]
    command = [TACHO, "bench", "--url", gateway.base_url, "--key-env", "KEY", *size, "--json"]

    levels = json.loads(run(command, {"KEY": gateway.key}))["data"]

    _warm_up, *receipts = reversed(gateway.receipts())
    outputs = [it["tokens"]["output"] for it in receipts]
    assert [it["output_tokens"] for it in levels] == [sum(outputs[:2]), sum(outputs[2:])]


def test_a_sweep_of_the_engine(counting):
    size = ["--concurrency", "1,2", "--rounds", "2", "--prompt-words", "8", "--max-tokens", "6"]
    before = counter(counting, "tokens_predicted_total")

    levels = json.loads(run([TACHO, "bench", "--url", counting.url, *size, "--json"]))["data"]

    shape = [(it["concurrency"], it["requests"], it["errors"]) for it in levels]
    assert shape == [(1, 2, 0), (2, 4, 0)]
    assert {speed["method"] for it in levels for speed in it["decode"]} == {"timings"}
    generated = counter(counting, "tokens_predicted_total") - before
    warm_up = generated - sum(it["output_tokens"] for it in levels)
    assert 1 <= warm_up <= 6
