"""The gateway's clock against llama.cpp's own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.engines import SLOTS
from harness.requests import exactly, uncached

# Long enough that a late wake-up at either end is far below the tolerance.
TOKENS = 200


@pytest.mark.parametrize("stream", [False, True], ids=["blocking", "stream"])
def test_mean_itl_is_within_five_percent_of_the_engines(llama_gateway, stream):
    reply = llama_gateway.client.generate(**exactly(TOKENS), stream=stream)

    receipt, timings = llama_gateway.receipt(reply.request_id), reply.last("timings")
    assert timings["predicted_n"] == TOKENS
    engine_ms = timings["predicted_ms"] / (TOKENS - 1)
    measured_ms = receipt["latency"]["itl_ms"]["mean"]
    print(f"ITL: {measured_ms} ms measured, {engine_ms:.3f} ms by the engine")
    assert measured_ms == pytest.approx(engine_ms, rel=0.05)
    assert receipt["engine"]["itl_ms"] == pytest.approx(engine_ms, abs=0.1)


def test_ttft_covers_the_prefill_and_not_the_decode(llama_gateway):
    # llama.cpp sends its headers before the prefill, so a clock stopped by them would fall short.
    reply = llama_gateway.client.generate(**uncached(exactly(64)))

    latency, timings = llama_gateway.receipt(reply.request_id)["latency"], reply.last("timings")
    assert latency["ttft_ms"] >= timings["prompt_ms"] - 0.1
    assert latency["total_ms"] - latency["ttft_ms"] >= timings["predicted_ms"] / 2


def test_speed_is_the_requests_own_while_others_generate(llama, llama_gateway):
    done = threading.Event()

    def generate_until_done():
        with llama.client.start(**exactly(1500), stream=True).parse() as chunks:
            for _ in chunks:
                if done.is_set():
                    break

    with ThreadPoolExecutor() as pool:
        others = [pool.submit(generate_until_done) for _ in range(SLOTS - 1)]
        try:
            llama.wait_for("the others start", lambda: len(llama.busy_slots()) == len(others))
            slots = [slot["id"] for slot in llama.busy_slots()]
            reply = llama_gateway.client.generate(**exactly(96))
            by_others = sum(llama.generated_tokens(slot) for slot in slots)
            assert len(llama.busy_slots()) == len(others)
        finally:
            done.set()
        for other in others:
            other.result()
    llama.wait_until_idle()

    receipt, timings = llama_gateway.receipt(reply.request_id), reply.last("timings")
    speed = receipt["speed"]
    assert by_others > 250
    assert speed["tokens"] == receipt["tokens"]["output"] == 96
    assert speed["tokens_per_second"] == pytest.approx(96_000 / timings["predicted_ms"], rel=0.01)
    by_gateway_clock = 1000 / receipt["latency"]["itl_ms"]["mean"]
    assert speed["tokens_per_second"] == pytest.approx(by_gateway_clock, rel=0.1)
