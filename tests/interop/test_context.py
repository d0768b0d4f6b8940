"""Tacho knows each engine's real context, and never passes off the answer to a cut prompt."""

import openai
import pytest

from harness.engines import CONTEXT_TOKENS, LlamaRouter
from harness.gateway import Gateway, upstreams_config
from harness.requests import STORY, ask

LONG = "word " * (CONTEXT_TOKENS + 100)
BUDGET = {"budgets": [{"tokens": 10_000_000, "per": "day"}]}

# Ollama drops the old turn, and then counts a prompt that looks like any short one.
LONG_HISTORY = {
    "messages": [
        {"role": "user", "content": LONG},
        {"role": "assistant", "content": "Noted."},
        {"role": "user", "content": "What did I say?"},
    ]
}
CUT_BY_OLLAMA = {"one message": ask(LONG), "history": LONG_HISTORY, "completion": {"prompt": LONG}}


def contexts(gateway):
    return {it.id: it.to_dict().get("context_window") for it in gateway.client.sdk.models.list()}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", CUT_BY_OLLAMA)
def test_a_prompt_that_ollama_would_cut_is_refused(ollama_gateway, case, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        ollama_gateway.client.generate(**CUT_BY_OLLAMA[case], max_tokens=1, stream=stream)
    assert raised.value.code == "context_length_exceeded"


def test_ollama_itself_answers_a_cut_prompt_and_the_operator_may_allow_that(ollama, tmp_path):
    request = {**LONG_HISTORY, "max_tokens": 1}
    assert ollama.client.generate(**request).body["usage"]["prompt_tokens"] < 50
    config = f'{upstreams_config(engine=ollama)}on_truncation = "flag"'
    with Gateway.configured(config, tmp_path / "gateway", ollama.model) as gateway:
        reply = gateway.client.generate(**request)
        assert "prompt_truncated" in gateway.receipt(reply.request_id)["flags"]


def test_a_prompt_of_more_bytes_than_the_context_has_tokens_may_still_fit(ollama_gateway):
    reply = ollama_gateway.client.generate(**ask("understanding " * 200), max_tokens=1)
    receipt = ollama_gateway.receipt(reply.request_id)
    assert (receipt["flags"], receipt["tokens"]["input"] > 200) == (["cached_unknown"], True)
    ollama_gateway.wait_for("it", lambda: contexts(ollama_gateway)["smol:latest"] == CONTEXT_TOKENS)


def test_a_prompt_that_ollama_would_cut_goes_to_a_larger_context(ollama, scripted, tmp_path):
    config = f"""{upstreams_config(small=ollama, large=scripted)}kind = "compatible"
        [[models]]
        name = "smol"
        upstreams = ["small"]
        fallbacks = ["larger"]
        fallback_on = ["context_overflow"]
        [[models]]
        name = "larger"
        upstreams = ["large"]"""
    with Gateway.configured(config, tmp_path / "gateway") as gateway:
        reply = gateway.client.generate(**LONG_HISTORY, max_tokens=1)
        assert gateway.receipt(reply.request_id)["upstream"] == "large"


def test_a_budget_does_not_lift_the_cap_of_an_ollama_model(ollama, tmp_path):
    ollama.create("brief:latest", "PARAMETER num_predict 3\nPARAMETER num_ctx 512\n")
    try:
        with Gateway.before(ollama, tmp_path / "gateway") as gateway:
            gateway.limit(BUDGET)
            reply = gateway.client.generate(**STORY, model="brief:latest")
            assert reply.body["usage"]["completion_tokens"] == 3
            assert contexts(gateway)["brief:latest"] == 512
    finally:
        ollama.remove("brief:latest")


def test_models_behind_the_router_of_llama_cpp_have_their_contexts_and_figures(tmp_path):
    with LlamaRouter(tmp_path / "router", {"short": 256, "long": 1_024}) as router:
        config = f'[routing]\ncheck_interval = "1s"\n{upstreams_config(engine=router)}'
        with Gateway.configured(config, tmp_path / "gateway") as gateway:
            assert contexts(gateway) == {"short": 256, "long": 1_024}
            # Asking for figures must not load a model.
            assert router.loaded() == []
            gateway.client.generate(**STORY, model="long", max_tokens=2)
            figures = gateway.wait_for(
                "figures", lambda: gateway.upstreams()["engine"]["telemetry"]
            )
            assert (figures["context"], figures["waiting"]) == (1_024, 0)
            assert router.loaded() == ["long"]
            assert gateway.upstreams()["engine"]["kind"] == "llama.cpp"


def test_images_for_a_text_model_do_not_eject_llama_cpp(llama, llama_gateway):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
    with pytest.raises(openai.InternalServerError):
        llama.client.generate(**ask([image]))
    for _ in range(8):
        with pytest.raises(openai.BadRequestError, match="image input is not supported"):
            llama_gateway.client.generate(**ask([image]))
    assert [it["state"] for it in llama_gateway.upstreams().values()] == ["up"]
