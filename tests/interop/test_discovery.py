"""Given only a URL, the gateway finds out what the engine is and what it serves."""

import openai
import pytest

from harness.engines import CONTEXT_TOKENS
from harness.gateway import TACHO, Gateway
from harness.process import free_port, run
from harness.requests import CHAT, STORY


def test_models_are_the_engines(engine, gateway):
    assert [model.id for model in gateway.client.sdk.models.list()] == [engine.model]
    assert gateway.client.sdk.models.retrieve(engine.model).id == engine.model


def test_banner_names_the_detected_kind(engine, gateway):
    upstream = gateway.wait_for("the upstream", lambda: gateway.output().partition("Upstream")[2])
    assert f"{engine.url}/v1 ({engine.kind})" in upstream


def test_engine_that_starts_after_the_gateway(start_engine, tmp_path):
    port = free_port()
    with Gateway(tmp_path / "gateway", "smol", "--upstream", f"http://127.0.0.1:{port}") as gateway:
        with pytest.raises(openai.InternalServerError):
            gateway.client.generate(**CHAT)

        with start_engine(tmp_path / "engine", port=port) as engine:
            gateway.wait_for("the model listed", lambda: gateway.client.sdk.models.list().data)
            call = {**STORY, "model": engine.model, "max_tokens": 1}
            stop = engine.client.generate(**call).body["choices"][0]["message"]["content"]
            reply = gateway.client.generate(**call, stop=[stop])

    # llama.cpp taken for `compatible` would give null here. No reply tells Ollama's kind.
    assert reply.body["choices"][0]["message"]["content"] == ""


def test_probe_reports_what_the_engine_gives(engine):
    report = run([TACHO, "check", "--upstream", engine.url, "--probe"])

    findings = dict(line.strip().split(": ", 1) for line in report.splitlines() if line[:2] == "  ")
    only_llama_cpp = "yes" if engine.kind == "llama.cpp" else "no"
    assert findings == {
        "dialect": f"{engine.kind} (detected)",
        "model": engine.model,
        "route": "/v1/chat/completions",
        "context": f"{CONTEXT_TOKENS} tokens",
        "usage": "yes",
        "cached tokens": only_llama_cpp,
        "timings": only_llama_cpp,
        "running count": only_llama_cpp,
    }
