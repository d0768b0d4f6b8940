"""Tacho never breaks a request that works without it, and never changes its answer.

Each request goes to each of four real engines directly and through Tacho: with and without a
budget, streaming and blocking, and in each protocol, both relayed and translated.
"""

import json

import pytest

from harness.compare import fields_in, leaves
from harness.engines import CONTEXT_TOKENS
from harness.protocols import gateway_speaking
from harness.requests import SHORT_ANSWER, STORY, TOOL_CALL, ask
from harness.wire import CHAT, COMPLETIONS, MESSAGES, RESPONSES, post

# It holds more output than any of the contexts has room for.
BUDGET = {"budgets": [{"tokens": 10_000_000, "per": "day"}]}

# The members of a blocking reply that docs/engines.md says may differ.
MAY_DIFFER = (
    ".metadata.weight_version",
    ".metrics.time_to_first_content_token_ms",
    ".completed_at",
    ".max_output_tokens",
)

COUNTING = "one two three four five six seven eight nine ten"
TOO_LONG = "word " * (CONTEXT_TOKENS + 100)
NAMED = {"type": "function", "function": {"name": "get_weather"}}
CITY = {"name": "city", "schema": {"type": "string", "enum": ["Grüße, 世界 🙂"]}}


def item(message):
    """llama.cpp's Responses need a type on an assistant's message."""
    return {"type": "message", **message}


ANSWERED = {
    "chat with no cap": (CHAT, SHORT_ANSWER),
    "chat cut by its cap": (CHAT, {**STORY, "max_tokens": 4}),
    "chat with the newer cap": (CHAT, {**SHORT_ANSWER, "max_completion_tokens": 24}),
    "chat with a stop string": (CHAT, {**STORY, "max_tokens": 12, "stop": [" a", ","]}),
    "chat with log probabilities": (
        CHAT,
        {**STORY, "max_tokens": 3, "logprobs": True, "top_logprobs": 2},
    ),
    "chat with a schema": (
        CHAT,
        {**STORY, "response_format": {"type": "json_schema", "json_schema": CITY}},
    ),
    "completion with no cap": (
        COMPLETIONS,
        {"prompt": "Italy: Rome\nSpain: Madrid\nFrance:", "stop": ["\n"]},
    ),
    "completion cut by its cap": (COMPLETIONS, {"prompt": COUNTING, "max_tokens": 3}),
    "completion with log probabilities": (
        COMPLETIONS,
        {"prompt": "a a a a a a a a", "max_tokens": 3, "logprobs": 1},
    ),
    "message": (MESSAGES, {**SHORT_ANSWER, "max_tokens": 24}),
    "message cut by its cap": (MESSAGES, {**STORY, "max_tokens": 4}),
    "response with no cap": (RESPONSES, {"input": [item(it) for it in SHORT_ANSWER["messages"]]}),
    "response cut by its cap": (RESPONSES, {"input": STORY["messages"], "max_output_tokens": 4}),
}


@pytest.fixture(scope="module")
def native(any_engine, tmp_path_factory):
    protocols = ["chat", "messages", "responses"]
    with gateway_speaking(protocols, any_engine, tmp_path_factory.mktemp("native")) as it:
        yield it


@pytest.fixture(scope="module")
def translating(any_engine, tmp_path_factory):
    with gateway_speaking(["chat"], any_engine, tmp_path_factory.mktemp("translating")) as it:
        yield it


def directly(engine, route, request):
    body = {"model": engine.model, "temperature": 0, **request}
    return post(f"{engine.url}/v1", "unused", route, body)


def through(gateway, route, request, limits):
    gateway.limit(limits)
    body = {"model": gateway.client.model, "temperature": 0, **request}
    return post(gateway.base_url, gateway.key, route, body)


def warm_up(engine, gateway, route, request):
    """A prefix cache changes counts and rounding, and a tenant does not share a direct caller's."""
    cap = "max_output_tokens" if route == RESPONSES else "max_tokens"
    brief = {name: it for name, it in request.items() if name != "max_completion_tokens"} | {cap: 1}
    directly(engine, route, brief)
    through(gateway, route, brief, {})


def contents(reply):
    return {path: it for path, it in leaves(reply.documents[0]) if not path.startswith(MAY_DIFFER)}


def assert_charged(gateway, relayed, counts):
    receipt = gateway.receipt(relayed.request_id)
    tokens = receipt["tokens"]
    assert (receipt["outcome"], tokens["input"], tokens["output"]) == ("ok", *counts)
    assert tokens["source"] != "estimated"


def assert_same_answers(engine, gateway, route, request):
    """Gives the engine's own blocking reply."""
    warm_up(engine, gateway, route, request)
    whole = directly(engine, route, request)
    streamed = directly(engine, route, {**request, "stream": True})
    for direct in (whole, streamed):
        assert (direct.status, direct.error()) == (200, None)
        for limits in ({}, BUDGET):
            relayed = through(gateway, route, {**request, "stream": direct.is_streamed}, limits)
            assert (relayed.status, relayed.error()) == (200, None), limits
            assert (relayed.text(), relayed.endings()) == (direct.text(), direct.endings()), limits
            assert_charged(gateway, relayed, whole.counts())
            if direct.is_streamed:
                # How an engine cuts a stream into chunks varies from call to call.
                differing = fields_in(relayed.documents) ^ fields_in(direct.documents)
                assert differing <= ({".response.max_output_tokens"} if limits else set())
            else:
                assert contents(relayed) == pytest.approx(contents(direct), abs=1e-3), limits
    return whole


@pytest.mark.parametrize("case", ANSWERED)
def test_the_answer_is_the_engines_own(any_engine, native, case):
    assert_same_answers(any_engine, native, *ANSWERED[case])


def test_a_tool_call_is_the_engines_own(any_engine, native):
    if any_engine.kind == "ollama":
        pytest.skip("Ollama cannot be made to call a tool, and this model never chooses to")
    # llama.cpp reads a named choice as `auto`.
    for choice in ["required"] if any_engine.kind == "llama.cpp" else ["required", NAMED]:
        request = {**TOOL_CALL, "tool_choice": choice}
        (body,) = assert_same_answers(any_engine, native, CHAT, request).documents
        call = body["choices"][0]["message"]["tool_calls"][0]["function"]
        assert (call["name"], json.loads(call["arguments"])) == ("get_weather", {"city": "Paris"})


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
@pytest.mark.parametrize("cap", [4, 32_000], ids=["cut", "with a cap beyond the context"])
def test_a_translated_answer_is_that_of_the_engines_chat(any_engine, translating, route, cap):
    chat = {**STORY, "max_tokens": cap} if cap < CONTEXT_TOKENS else SHORT_ANSWER
    request = {
        MESSAGES: {"messages": chat["messages"], "max_tokens": cap},
        RESPONSES: {"input": chat["messages"], "max_output_tokens": cap},
    }[route]
    ending = {
        (MESSAGES, "length"): "max_tokens",
        (MESSAGES, "stop"): "end_turn",
        (RESPONSES, "length"): "incomplete",
        (RESPONSES, "stop"): "completed",
    }
    warm_up(any_engine, translating, CHAT, chat)
    direct = directly(any_engine, CHAT, chat)
    for stream in (False, True):
        for limits in ({}, BUDGET):
            relayed = through(translating, route, {**request, "stream": stream}, limits)
            assert (relayed.status, relayed.text()) == (200, direct.text())
            assert relayed.endings() == [ending[route, it] for it in direct.endings()]
            assert relayed.counts() == direct.counts()
            assert_charged(translating, relayed, direct.counts())


@pytest.mark.parametrize(
    "mistake",
    [
        {"messages": "Hi"},
        {
            **STORY,
            "max_tokens": 2,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "x", "schema": {"type": "colour"}},
            },
        },
    ],
    ids=["messages that are no list", "a bad schema"],
)
def test_a_clients_mistake_is_not_held_against_the_engine(any_engine, native, mistake):
    direct = directly(any_engine, CHAT, mistake)
    assert direct.error() is not None
    for stream in (False, True):
        for limits in ({}, BUDGET):
            relayed = through(native, CHAT, {**mistake, "stream": stream}, limits)
            # llama.cpp and Ollama answer 500 to some mistakes.
            assert relayed.status == 400, (direct, relayed)
    assert native.upstreams()["engine"]["state"] == "up"
    assert native.upstreams()["engine"]["last_error"] is None


@pytest.mark.parametrize("route", [CHAT, MESSAGES, RESPONSES])
def test_a_long_prompt_is_refused_in_words_that_agents_know(any_engine, native, translating, route):
    request = {"input": TOO_LONG} if route == RESPONSES else {**ask(TOO_LONG), "max_tokens": 8}
    for gateway in (native, translating):
        for stream in (False, True):
            for limits in ({}, BUDGET):
                relayed = through(gateway, route, {**request, "stream": stream}, limits)
                assert relayed.status == 400, relayed
                if route == MESSAGES:
                    assert relayed.error()["message"].startswith("prompt is too long"), relayed
                elif route == RESPONSES:
                    assert relayed.error()["code"] == "context_length_exceeded", relayed
                assert gateway.receipt(relayed.request_id)["cost"] in (None, "0.00")
