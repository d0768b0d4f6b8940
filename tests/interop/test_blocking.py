"""A blocking call goes upstream as a stream. Its reply must be the one the engine would give."""

import json

import pytest

from harness.compare import both_ways, steady
from harness.requests import CHAT, COMPLETION, SHORT_ANSWER, TOOL_CALL

# The emoji and the ideographs each take several tokens, which are not UTF-8 on their own.
NON_ASCII = "Grüße, 世界 🙂"
FORCE_NON_ASCII = {"max_tokens": 40, "extra_body": {"grammar": f'root ::= "{NON_ASCII}"'}}


def same_reply(engine, gateway, request):
    direct, relayed = both_ways(engine, gateway, request)
    assert steady(relayed.body) == steady(direct.body)
    tokens, usage = gateway.receipt(relayed.request_id)["tokens"], direct.body["usage"]
    assert tokens["input"] == usage["prompt_tokens"]
    assert tokens["output"] == usage["completion_tokens"]
    return relayed.body["choices"][0]


def text_of(choice):
    return choice["message"]["content"] if "message" in choice else choice["text"]


either_route = pytest.mark.parametrize("call", [CHAT, COMPLETION], ids=["chat", "completion"])


@either_route
def test_reply_cut_by_its_cap(engine, gateway, call):
    choice = same_reply(engine, gateway, call)
    assert choice["finish_reason"] == "length"
    assert text_of(choice)


def test_reply_that_ends_by_itself(engine, gateway):
    choice = same_reply(engine, gateway, {**SHORT_ANSWER, "max_tokens": 80})
    assert choice["finish_reason"] == "stop"
    assert "Paris" in text_of(choice)


@either_route
def test_stop_string(engine, gateway, call):
    whole = text_of(same_reply(engine, gateway, call))
    # It spans two words, so the engine has to hold a token back.
    stop = " ".join(whole.split(" ")[3:5])
    choice = same_reply(engine, gateway, {**call, "stop": [stop]})
    assert choice["finish_reason"] == "stop"
    assert text_of(choice) == whole[: whole.index(stop)]


@either_route
def test_empty_content(engine, gateway, call):
    first_token = text_of(same_reply(engine, gateway, {**call, "max_tokens": 1}))
    choice = same_reply(engine, gateway, {**call, "stop": [first_token]})
    assert text_of(choice) == ""


@either_route
def test_non_ascii_from_llama_cpp(llama, llama_gateway, call):
    assert text_of(same_reply(llama, llama_gateway, {**call, **FORCE_NON_ASCII})) == NON_ASCII


def test_non_ascii_from_ollama(ollama, ollama_gateway):
    schema = {"name": "greeting", "schema": {"type": "string", "enum": [NON_ASCII]}}
    response_format = {"type": "json_schema", "json_schema": schema}
    call = {**CHAT, "max_tokens": 40, "response_format": response_format}
    assert json.loads(text_of(same_reply(ollama, ollama_gateway, call))) == NON_ASCII


def test_chat_logprobs(engine, gateway):
    choice = same_reply(engine, gateway, {**CHAT, "logprobs": True, "top_logprobs": 2})
    assert len(choice["logprobs"]["content"]) == CHAT["max_tokens"]


def test_completion_logprobs(engine, gateway):
    choice = same_reply(engine, gateway, {**COMPLETION, "logprobs": 2})
    assert text_of(choice)


def test_tool_call(llama, llama_gateway):
    choice = same_reply(llama, llama_gateway, TOOL_CALL)
    assert choice["finish_reason"] == "tool_calls"
    (call,) = choice["message"]["tool_calls"]
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
    assert llama_gateway.receipts()[0]["latency"]["ttft_source"] == "gateway"
