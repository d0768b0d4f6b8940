"""A stream has the engine's own chunks: the counts that the gateway asked for do not show."""

import pytest

from harness.compare import both_ways, steady
from harness.requests import CHAT, ROUTES, TOOL_CALL

OPTIONS = {
    "plain": {},
    "usage": {"stream_options": {"include_usage": True}},
    "no_usage": {"stream_options": {"include_usage": False}},
}
LLAMA_CPP_CALLS = {
    "tool_call": TOOL_CALL,
    "logprobs": {**CHAT, "logprobs": True},
    "two_choices": {**CHAT, "n": 2},
    "stop_string": {**CHAT, "stop": [" a "]},
    "running_timings": {**CHAT, "extra_body": {"timings_per_token": True}},
    "progress": {**CHAT, "extra_body": {"return_progress": True}},
}


def assert_same_chunks(engine, gateway, request):
    direct, relayed = both_ways(engine, gateway, {**request, "stream": True})
    assert len(direct.documents) > 2
    assert steady(relayed.documents) == steady(direct.documents)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("options", OPTIONS)
def test_stream_has_the_engines_chunks(engine, gateway, route, options):
    assert_same_chunks(engine, gateway, {**ROUTES[route], **OPTIONS[options]})


@pytest.mark.parametrize("call", LLAMA_CPP_CALLS)
def test_llama_cpp_options_keep_their_chunks(llama, llama_gateway, call):
    assert_same_chunks(llama, llama_gateway, LLAMA_CPP_CALLS[call])


def test_sdk_stream_helper_builds_the_whole_reply(engine, gateway):
    request = {"model": engine.model, "temperature": 0, **CHAT}
    with gateway.client.sdk.chat.completions.stream(**request) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        choice = stream.current_completion_snapshot.choices[0]
    assert text
    assert (choice.message.content, choice.finish_reason) == (text, "length")
