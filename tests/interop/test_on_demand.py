"""Engines that load models on demand. Watching them loads nothing, and a load is not prefill."""

import json
import time

import httpx2
import pytest

from harness.engines import CONTEXT_TOKENS, TACHO, LlamaCpp, LlamaRouter, Ollama
from harness.gateway import Gateway, upstreams_config
from harness.process import run
from harness.requests import STORY

OFTEN = '[telemetry]\nscrape_interval = "100ms"\n[routing]\ncheck_interval = "100ms"\n'
TEN_ROUNDS_S = 1


def watching(engine, folder):
    config = OFTEN + upstreams_config(engine=engine)
    return Gateway.configured(config, folder / "gateway", engine.model)


def models_of(gateway):
    """It also lets the gateway watch for a while."""
    models = {it.id: it.to_dict() for it in gateway.client.sdk.models.list()}
    time.sleep(TEN_ROUNDS_S)
    return models


def is_cold(gateway, **request):
    reply = gateway.client.generate(**STORY, max_tokens=3, **request)
    return "cold_load" in gateway.receipt(reply.request_id)["flags"]


def assert_envelope_has_only_warm_requests(gateway):
    warm = [it for it in gateway.receipts() if "cold_load" not in it["flags"]]
    report = json.loads(run([TACHO, "envelope", "--json", "--data-dir", gateway.data_dir]))
    ttfts = [it["ttft_ms"] for it in report["data"] if it["ttft_ms"]]
    assert max(it["max"] for it in ttfts) == max(it["latency"]["ttft_ms"] for it in warm)


def is_asleep(engine):
    return httpx2.get(f"{engine.url}/props").json()["is_sleeping"]


def test_ollama(tmp_path):
    def loaded():
        return httpx2.get(f"{engine.url}/api/ps").json()["models"]

    with Ollama(tmp_path / "engine") as engine, watching(engine, tmp_path) as gateway:
        before = models_of(gateway)[engine.model]
        assert loaded() == []

        assert [is_cold(gateway), is_cold(gateway)] == [True, False]
        after = models_of(gateway)[engine.model]
        assert not is_cold(gateway)
        assert_envelope_has_only_warm_requests(gateway)

        httpx2.post(f"{engine.url}/api/generate", json={"model": engine.model, "keep_alive": 0})
        engine.wait_for("the model unloaded", lambda: not loaded())
        models_of(gateway)
        assert loaded() == []
        assert is_cold(gateway)

    assert before["capabilities"] == after["capabilities"] == ["chat"]
    # Ollama chooses the context as it loads a model.
    assert before.get("context_window", CONTEXT_TOKENS) == after["context_window"] == CONTEXT_TOKENS


def test_llama_cpps_router(tmp_path):
    contexts = {"small": 512, "large": 1024}
    with (
        LlamaRouter(tmp_path / "engine", contexts) as engine,
        watching(engine, tmp_path) as gateway,
    ):
        models_of(gateway)
        assert engine.loaded() == []

        assert [is_cold(gateway), is_cold(gateway)] == [True, False]
        models_of(gateway)
        assert engine.loaded() == ["small"]
        assert [is_cold(gateway, model=it) for it in ("large", "small")] == [True, False]
        assert_envelope_has_only_warm_requests(gateway)
        models = models_of(gateway)

    assert {name: models[name].get("context_window") for name in contexts} == contexts
    assert all("chat" in models[name].get("capabilities", []) for name in contexts)


@pytest.mark.parametrize("begins_asleep", [False, True], ids=["awake", "asleep"])
def test_llama_cpp_that_sleeps(tmp_path, begins_asleep):
    with LlamaCpp(tmp_path / "engine", "--metrics", "--sleep-idle-seconds", "1") as engine:
        if begins_asleep:
            engine.wait_for("it sleep", lambda: is_asleep(engine))
        with watching(engine, tmp_path) as gateway:
            if not begins_asleep:
                is_cold(gateway)
                engine.wait_for("it sleep", lambda: is_asleep(engine), 20)
            model = models_of(gateway)["smol"]
            assert is_asleep(engine)
            assert "exiting sleeping state" not in engine.output() or not begins_asleep

            assert [is_cold(gateway), is_cold(gateway)] == [True, False]
            assert_envelope_has_only_warm_requests(gateway)
            assert "exiting sleeping state" in engine.output()

    assert model["context_window"] == CONTEXT_TOKENS
    assert "chat" in model["capabilities"]
