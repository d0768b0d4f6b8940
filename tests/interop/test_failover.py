"""With two engines behind it, the gateway hides what one of them cannot do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.engines import SLOTS, LlamaCpp
from harness.gateway import Gateway, upstreams_config
from harness.requests import STREAM_WITH_USAGE, ask, exactly
from harness.traffic import TOKENS, Traffic, one_receipt_each

SMALL_SLOTS = 2
SMALL_CONTEXT = 256


def start_small(folder, port=None):
    return LlamaCpp(folder, port=port, slots=SMALL_SLOTS, context_tokens=SMALL_CONTEXT)


@pytest.fixture
def small(tmp_path):
    with start_small(tmp_path / "small") as it:
        yield it


def small_first(small, large):
    return f"""
        routing.policy = "weighted"
        {upstreams_config(small=small, large=large)}
        [[models]]
        name = "smol"
        upstreams = [{{ name = "small", weight = 100 }}, {{ name = "large" }}]
    """


def test_engine_killed_and_restarted_under_load(llama, small, tmp_path):
    config = upstreams_config(victim=small, survivor=llama)
    with Gateway.configured(config, tmp_path / "gateway") as gateway:

        def served_by_victim():
            receipts = gateway.receipts()
            return sum((it["upstream"], it["outcome"]) == ("victim", "ok") for it in receipts)

        with Traffic(gateway, clients=4) as traffic:
            gateway.wait_for("the victim used", served_by_victim)
            small.wait_for("a request at work", small.busy_slots)
            small.kill()
            traffic.wait_for_more(8)
            gateway.wait_for("it left out", lambda: gateway.upstreams()["victim"]["state"] != "up")

            before = served_by_victim()
            with start_small(tmp_path / "again", small.port):
                gateway.wait_for("it used again", lambda: served_by_victim() > before)
                traffic.stop()

        failed = [call for call in traffic.calls if call.error]
        print(f"{len(traffic.calls)} calls, of which {len(failed)} were cut")
        assert [call for call in failed if not (call.stream and call.text)] == []
        assert len(failed) <= SMALL_SLOTS
        receipts = one_receipt_each(gateway, (call.request_id for call in traffic.calls))

    for call in traffic.calls:
        receipt = receipts[call.request_id]
        if call.error:
            assert call.error.code == "upstream_stream_cut"
            assert (receipt["outcome"], receipt["upstream"]) == ("failed", "victim")
        else:
            assert (receipt["outcome"], receipt["tokens"]["output"]) == ("ok", TOKENS)


def test_blocking_call_outlives_the_engine_that_began_it(llama, small, tmp_path):
    with (
        Gateway.configured(small_first(small, llama), tmp_path / "gateway") as gateway,
        ThreadPoolExecutor(1) as pool,
    ):
        call = pool.submit(gateway.client.generate, **exactly(96))
        (slot,) = small.wait_for("the request start", small.busy_slots)
        small.wait_for("some output", lambda: small.generated_tokens(slot["id"]) >= 4)
        small.kill()

        reply = call.result()
        (receipt,) = gateway.receipts()
    assert reply.body["usage"]["completion_tokens"] == 96
    assert (receipt["outcome"], receipt["tokens"]["output"]) == ("ok", 96)
    assert [attempt["upstream"] for attempt in receipt["attempts"]] == ["small", "large"]


def test_slots_are_the_concurrency_limit(llama, small, tmp_path):
    with Gateway.configured(upstreams_config(small=small, large=llama), tmp_path / "both") as both:

        def limits():
            return {name: it["concurrency"] for name, it in both.upstreams().items()}

        both.wait_for("both limits", lambda: all(limits().values()))
        assert limits() == {"small": SMALL_SLOTS, "large": SLOTS}


def test_requests_beyond_the_slots_wait_in_the_gateway(small, tmp_path):
    with (
        Gateway.configured(upstreams_config(small=small), tmp_path / "gateway") as gateway,
        ThreadPoolExecutor(1) as pool,
    ):
        streams = [gateway.client.start(**exactly(200), stream=True) for _ in range(SMALL_SLOTS)]
        waiting = pool.submit(gateway.client.generate, **exactly(1))
        gateway.wait_for("a queue", lambda: gateway.upstreams()["small"]["queued"] == 1)
        assert gateway.upstreams()["small"]["in_flight"] == SMALL_SLOTS

        for stream in streams:
            stream.parse().close()
        receipt = gateway.receipt(waiting.result().request_id)
    assert receipt["outcome"] == "ok"
    assert receipt["latency"]["queue_ms"] > 0


@pytest.mark.parametrize(
    ("word", "mode", "expected"),
    [
        # A lone letter is a whole token, which the gateway's estimate takes for far less.
        pytest.param("q ", {}, [("small", 400), ("large", 200)], id="blocking"),
        pytest.param("q ", STREAM_WITH_USAGE, [("small", 400), ("large", 200)], id="stream"),
        pytest.param("word ", {}, [("large", 200)], id="foreseen"),
    ],
)
def test_context_overflow_goes_to_the_larger_engine(llama, small, tmp_path, word, mode, expected):
    with Gateway.configured(small_first(small, llama), tmp_path / "gateway") as gateway:
        reply = gateway.client.generate(**ask(word * SMALL_CONTEXT), max_tokens=2, **mode)
        (receipt,) = gateway.receipts()
    assert receipt["tokens"]["input"] == reply.last("usage")["prompt_tokens"] > SMALL_CONTEXT
    assert [(it["upstream"], it["status"]) for it in receipt["attempts"]] == expected
