"""Responses that continue on a stateless engine, on one gateway and across replicas."""

import base64
import json
import re
from pathlib import Path

import httpx2
import openai
import pytest

from harness.calls import Client
from harness.gateway import Gateway
from harness.process import Process, run
from harness.tool_caller import LAST_WORDS, Step, ToolCaller

VERCEL = Path(__file__).parent / "node" / "vercel.js"
FIRST, SECOND = "Name a colour.", "Name another."
BRIEF = {"temperature": 0, "max_output_tokens": 16}

either_mode = pytest.mark.parametrize("stream", [False, True], ids=["blocking", "stream"])


def respond(client, stream=False, **request):
    request = {"model": client.model, **BRIEF, **request}
    if not stream:
        return client.sdk.responses.create(**request)
    *_, last = client.sdk.responses.create(**request, stream=True)
    return last.response


def reference_to(response):
    return {"type": "item_reference", "id": response.output[0].id}


def assert_gone(client, response):
    for request in ({"previous_response_id": response.id}, {"input": [reference_to(response)]}):
        with pytest.raises(openai.APIStatusError, match="store") as raised:
            respond(client, **{"input": SECOND, **request})
        assert raised.value.status_code in (400, 404)
    for call in (client.sdk.responses.retrieve, client.sdk.responses.delete):
        with pytest.raises(openai.NotFoundError):
            call(response.id)


@pytest.mark.parametrize("kind", ["gemini", "anthropic"])
@pytest.mark.parametrize("mode", ["generateText", "streamText"])
def test_the_vercel_ai_sdk_takes_two_tool_steps(tmp_path, mode, kind):
    """The scripted model refuses a turn that has lost a call or its signature."""
    steps = [Step("weather", {"city": it}) for it in ("Tokyo", "Paris")]
    with ToolCaller(steps) as caller:
        config = f"""
            [[upstreams]]
            name = "model"
            url = "{caller.url}"
            kind = "{kind}"
            [[models]]
            name = "chat"
            upstreams = ["model"]"""
        with Gateway.configured(config, tmp_path / "gateway") as gateway:
            result = json.loads(run(["node", VERCEL, gateway.base_url, gateway.key, mode]))
            receipts = gateway.receipts()

    assert (caller.refusals, result["errors"], result["text"]) == ([], [], LAST_WORDS)
    assert "Tokyo" in caller.results[0] and "Paris" in caller.results[1]
    assert "item_reference" in result["inputTypes"][-1]
    assert result["usage"] == [[20_000, 9]] * 3
    assert [(it["route"], it["outcome"]) for it in receipts] == [("/v1/responses", "ok")] * 3


@either_mode
def test_a_previous_response_stands_for_its_conversation(llama_gateway, stream):
    client = llama_gateway.client
    first = respond(client, stream, input=FIRST, instructions="Be brief.")

    second = respond(client, stream, input=SECOND, previous_response_id=first.id)
    third = respond(client, stream, input=FIRST, previous_response_id=second.id)

    # Instructions are not carried over.
    turns = [FIRST, first.output_text, SECOND, second.output_text, FIRST]
    roles = ["user", "assistant"] * 3
    messages = [{"role": role, "content": it} for role, it in zip(roles, turns, strict=False)]
    written_out = respond(client, input=messages, store=False)
    assert third.usage.input_tokens == written_out.usage.input_tokens
    assert (second.previous_response_id, third.previous_response_id) == (first.id, second.id)


@either_mode
def test_a_response_is_retrieved_until_it_is_deleted(llama_gateway, stream):
    client = llama_gateway.client
    response = respond(client, stream, input=FIRST)

    assert client.sdk.responses.retrieve(response.id).to_dict() == response.to_dict()
    assert response.to_dict()["store"] is True

    client.sdk.responses.delete(response.id)
    assert_gone(client, response)


def test_another_key_cannot_see_a_response(llama_gateway):
    made = httpx2.post(
        f"{llama_gateway.admin_url}/admin/v1/keys",
        headers={"authorization": f"Bearer {llama_gateway.admin_token}"},
        json={"tenant": "default"},
    ).raise_for_status()
    response = respond(llama_gateway.client, input=FIRST)

    assert_gone(Client(llama_gateway.base_url, made.json()["key"], "smol"), response)

    assert llama_gateway.client.sdk.responses.retrieve(response.id).id == response.id


def test_a_response_that_is_not_to_be_stored_is_not_kept(llama_gateway):
    response = respond(llama_gateway.client, input=FIRST, store=False)

    assert_gone(llama_gateway.client, response)


def test_replicas_continue_each_others_responses_and_valkey_reads_none(cluster, scripted, tmp_path):
    def last_prompt():
        return [it["content"] for it in scripted.received[-1]["messages"]]

    replicas = cluster.start(3)
    key = replicas[0].new_key("acme")["key"]
    a, b, c = (Client(it.base_url, key, "chat") for it in replicas)
    stranger = Client(replicas[1].base_url, replicas[1].new_key("acme")["key"], "chat")
    watch = ["valkey-cli", "-h", "127.0.0.1", "-p", str(cluster.valkey.port), "MONITOR"]

    with Process(watch, tmp_path / "monitor", {}) as monitor:
        monitor.wait_for("it watch", lambda: "OK" in monitor.output())
        first = respond(a, input=FIRST)
        second = respond(b, True, input=SECOND, previous_response_id=first.id)
        assert last_prompt() == [FIRST, "a", SECOND]
        respond(c, input=FIRST, previous_response_id=second.id)
        assert last_prompt() == [FIRST, "a", SECOND, "a", FIRST]
        respond(b, input=[reference_to(first), {"role": "user", "content": SECOND}])
        assert last_prompt() == ["a", SECOND]
        assert c.sdk.responses.retrieve(first.id).to_dict() == first.to_dict()
        assert_gone(stranger, first)

        c.sdk.responses.delete(first.id)
        for client in (a, b, c):
            assert_gone(client, first)
        cluster.valkey.call("ECHO", "the-end")
        seen = monitor.wait_for(
            "the end", lambda: "the-end" in monitor.output() and monitor.output()
        )

    assert "publish" in seen.lower()
    # Base64 hides nothing, so what it holds is searched too.
    readable = seen.encode() + b"".join(map(decodings, re.findall(r"[A-Za-z0-9+/]{24,}", seen)))
    for secret in (FIRST, SECOND, "output_text", first.id, first.output[0].id, key):
        assert secret.encode() not in readable


def decodings(text):
    return b"".join(
        base64.b64decode(text[start:][: (len(text) - start) // 4 * 4]) for start in range(4)
    )
