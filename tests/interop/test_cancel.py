"""A client that leaves stops the engine, and pays for what was generated."""

import http.client
import json
from itertools import islice
from urllib.parse import urlsplit

import pytest

from harness.requests import STORY, exactly

CAP = 1500
READ = 24
# The tokens that an engine may make while a hang-up reaches it. About two is usual.
OVERRUN = 32


@pytest.fixture
def prompt_tokens(llama):
    """Also resets the count in the slot that holds this prompt, which the next request reuses."""
    return llama.client.generate(**STORY, max_tokens=1).body["usage"]["prompt_tokens"]


def assert_stopped_and_charged(llama, gateway, slot, prompt_tokens, at_hang_up):
    receipt = gateway.wait_for_only_receipt()
    llama.wait_until_idle()
    generated, tokens = llama.generated_tokens(slot["id"]), receipt["tokens"]
    print(f"tokens: {at_hang_up} at hang-up, {tokens['output']} charged, {generated} generated")
    assert (receipt["outcome"], tokens["source"]) == ("cancelled", "timings")
    assert tokens["input"] == prompt_tokens
    assert READ <= tokens["output"] <= generated < at_hang_up + OVERRUN


def test_closing_a_stream_stops_llama_cpp(llama, llama_gateway, prompt_tokens):
    with llama_gateway.client.start(**exactly(CAP), stream=True).parse() as chunks:
        texts = (chunk for chunk in chunks if chunk.choices[0].delta.content)
        assert len(list(islice(texts, READ))) == READ
        (slot,) = llama.busy_slots()
        at_hang_up = llama.generated_tokens(slot["id"])
    assert_stopped_and_charged(llama, llama_gateway, slot, prompt_tokens, at_hang_up)


def test_leaving_a_blocking_call_stops_llama_cpp(llama, llama_gateway, prompt_tokens):
    # The SDK can leave a blocking call only by a time-out, which would race the engine.
    connection = http.client.HTTPConnection(urlsplit(llama_gateway.base_url).netloc)
    body = {"model": llama.model, **STORY, "max_tokens": CAP, "ignore_eos": True}
    headers = {"authorization": f"Bearer {llama_gateway.key}", "content-type": "application/json"}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
    (slot,) = llama.wait_for("the request start", llama.busy_slots)
    llama.wait_for("some output", lambda: llama.generated_tokens(slot["id"]) >= 2 * READ)
    at_hang_up = llama.generated_tokens(slot["id"])
    connection.close()
    assert_stopped_and_charged(llama, llama_gateway, slot, prompt_tokens, at_hang_up)


def test_closing_a_stream_from_ollama_is_charged_an_estimate(ollama_gateway):
    with ollama_gateway.client.start(**STORY, max_tokens=CAP, stream=True).parse() as chunks:
        assert len(list(islice(chunks, READ))) == READ

    receipt = ollama_gateway.wait_for_only_receipt()
    tokens = receipt["tokens"]
    assert (receipt["outcome"], tokens["source"]) == ("cancelled", "estimated")
    assert READ <= tokens["output"] < CAP
    assert tokens["input"] > 0
