"""What vLLM and SGLang have in common: a default cap, salted caches, choices and figures."""

import re

import httpx2
import pytest

from harness.calls import Client
from harness.engines import CONTEXT_TOKENS
from harness.gateway import Gateway, upstreams_config
from harness.requests import STORY, ask

BUDGET = {"budgets": [{"tokens": 10_000_000, "per": "day"}]}


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def engine(request):
    return request.getfixturevalue(request.param)


def configured(engine, folder, keys=""):
    config = f'[routing]\ncheck_interval = "1s"\n{upstreams_config(engine=engine)}{keys}'
    return Gateway.configured(config, folder / "gateway")


def running_requests(engine):
    metrics = httpx2.get(f"{engine.url}/metrics").text
    pattern = r"^(?:vllm:num_requests_running|sglang:num_running_reqs)\S* (\S+)$"
    return max(map(float, re.findall(pattern, metrics, re.MULTILINE)))


def client_of(gateway, tenant):
    headers = {"authorization": f"Bearer {gateway.admin_token}"}
    with httpx2.Client(base_url=f"{gateway.admin_url}/admin/v1", headers=headers) as admin:
        admin.post("/tenants", json={"name": tenant}).raise_for_status()
        key = admin.post("/keys", json={"tenant": tenant}).raise_for_status().json()["key"]
    return Client(gateway.base_url, key, "smol")


def test_it_is_recognised_with_its_context_and_its_figures(engine, tmp_path):
    with configured(engine, tmp_path) as gateway:
        gateway.client.generate(**STORY, max_tokens=2)
        figures = gateway.wait_for("figures", lambda: gateway.upstreams()["engine"]["telemetry"])
        upstream = gateway.upstreams()["engine"]
        (model,) = gateway.client.sdk.models.list()
    assert (upstream["kind"], upstream["state"]) == (engine.kind, "up")
    assert model.to_dict()["context_window"] == CONTEXT_TOKENS
    assert figures["kv_tokens"] >= CONTEXT_TOKENS
    assert figures["waiting"] == 0


def test_a_budget_does_not_lift_the_default_cap_of_a_completion(engine, gateway):
    gateway.limit(BUDGET)
    reply = gateway.client.generate(prompt="one two three four five six seven eight nine ten")
    assert reply.body["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize("stream", [False, True])
def test_a_budget_takes_no_room_from_a_long_prompt(engine, gateway, stream):
    # The budget holds less than the context, and more than the room after the prompt.
    gateway.limit({"budgets": [{"tokens": 2_400, "per": "day"}]})
    request = {**ask("word " * 400), "stop": [" "], "stream": stream}
    reply = gateway.client.generate(**request)
    assert gateway.receipt(reply.request_id)["outcome"] == "ok"


@pytest.mark.parametrize("stream", [False, True])
def test_every_choice_is_charged(engine, gateway, stream):
    request = {
        **STORY,
        "max_tokens": 3,
        "n": 2,
        "temperature": 1,
        "extra_body": {"ignore_eos": True},
    }
    direct = engine.client.generate(**request).body["usage"]
    reply = gateway.client.generate(**request, stream=stream)
    tokens = gateway.receipt(reply.request_id)["tokens"]
    assert (tokens["input"], tokens["output"]) == (direct["prompt_tokens"], 6)


@pytest.mark.parametrize("shares", [False, True])
def test_tenants_share_a_cached_prompt_only_with_share_cache(engine, tmp_path, shares):
    request = {**ask(f"{shares} " + "Our secret plan has many steps. " * 12), "max_tokens": 1}

    def cached_for(client):
        usage = client.generate(**request).body["usage"]
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    with configured(engine, tmp_path, "share_cache = true" if shares else "") as gateway:
        first, second = (
            client_of(gateway, f"a-{int(shares)}"),
            client_of(gateway, f"b-{int(shares)}"),
        )
        cached_for(first)
        assert cached_for(first) >= 64
        assert cached_for(second) >= 64 if shares else cached_for(second) == 0


def test_a_hang_up_stops_the_engine_and_is_charged_by_its_count(engine, gateway):
    request = {**STORY, "max_tokens": 1_500, "extra_body": {"ignore_eos": True}, "stream": True}
    with gateway.client.start(**request).parse() as chunks:
        for number, _ in enumerate(chunks):
            if number == 4:
                break
    receipt = gateway.wait_for_only_receipt()
    assert (receipt["outcome"], receipt["tokens"]["input"]) == ("cancelled", 18)
    assert receipt["tokens"]["source"] != "estimated"
    assert 4 <= receipt["tokens"]["output"] < 100
    gateway.wait_for("the engine idle", lambda: running_requests(engine) == 0, patience_s=30)
