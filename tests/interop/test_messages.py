"""Anthropic's Messages, as its official SDK meets it before real engines."""

from itertools import islice

import anthropic
import pytest

from harness.engines import CONTEXT_TOKENS, LlamaCpp
from harness.process import PATIENCE_S
from harness.protocols import (
    FORECAST,
    PAGE_TOKENS,
    QUESTION,
    SPENT,
    Weather,
    assert_metered,
    gateway_speaking,
)
from harness.requests import CHAT, SHORT_ANSWER, STORY, TOOL_CALL, ask

ROUTE = "/v1/messages"
TOOLS = [{"name": "weather", "input_schema": Weather.model_json_schema()}]
# The SDK has no argument for it.
GREEDY = {"extra_body": {"temperature": 0}}

either_mode = pytest.mark.parametrize("stream", [False, True], ids=["blocking", "stream"])
either_path = pytest.mark.parametrize(
    "protocols", [["chat"], ["chat", "messages"]], ids=["translated", "native"]
)


def sdk(gateway, **options):
    settings = {"api_key": gateway.key, "max_retries": 0, "timeout": PATIENCE_S, **options}
    return anthropic.Anthropic(base_url=gateway.base_url.removesuffix("/v1"), **settings)


def send(client, stream, **request):
    """The whole message, which for a stream is what the SDK accumulates."""
    if not stream:
        return client.messages.parse(**request, **GREEDY)
    with client.messages.stream(**request, **GREEDY) as events:
        return events.get_final_message()


def metered(gateway, stream, **request):
    """A message and the counts in its receipt, which must agree with its usage."""
    message = send(sdk(gateway), stream, model=gateway.client.model, **request)
    receipt = gateway.receipts()[0]
    assert_metered(receipt, ROUTE, stream)
    tokens, usage = receipt["tokens"], message.usage
    cached = usage.cache_read_input_tokens or 0
    assert (usage.input_tokens + cached, cached, usage.output_tokens) == (
        tokens["input"],
        tokens["cached_input"],
        tokens["output"],
    )
    return message, tokens


@either_mode
def test_a_tool_call_makes_the_round_trip_and_keeps_its_prefix(builtin, stream):
    # Each mode has its own system prompt, so that neither finds the other's in the cache.
    request = {**ask(QUESTION), "system": f"Streaming: {stream}.", "tools": TOOLS}
    forced = {"type": "any", "disable_parallel_tool_use": True}

    first, before = metered(builtin, stream, **request, tool_choice=forced, max_tokens=200)
    (call,) = first.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
    request["messages"] += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second, after = metered(builtin, stream, **request, tool_choice={"type": "none"}, max_tokens=8)

    assert (first.stop_reason, call.type, call.name) == ("tool_use", "tool_use", "weather")
    Weather.model_validate(call.input)
    assert second.content[0].text
    assert before["cached_input"] < before["input"] - PAGE_TOKENS < after["cached_input"]


@either_mode
def test_the_sdk_parses_a_structured_answer(builtin, stream):
    request = ask("I live in Tokyo and use metres. Answer in JSON.")

    message, _ = metered(builtin, stream, **request, output_format=Weather, max_tokens=200)

    assert message.stop_reason == "end_turn"
    assert isinstance(message.parsed_output, Weather)


def assert_counts_exactly(gateway):
    request = {**ask(QUESTION), "system": "Be brief.", "tools": TOOLS}
    request["model"] = gateway.client.model
    receipts = gateway.receipts()

    counted = sdk(gateway).messages.with_raw_response.count_tokens(**request)

    assert counted.headers["x-tacho-count"] == "exact"
    assert gateway.receipts() == receipts
    send(sdk(gateway), False, **request, max_tokens=1)
    assert counted.parse().input_tokens == gateway.receipts()[0]["tokens"]["input"]


def test_the_built_in_engine_counts_what_it_then_charges(builtin):
    assert_counts_exactly(builtin)


@either_path
def test_llama_cpp_counts_what_it_then_charges(llama, tmp_path, protocols):
    with gateway_speaking(protocols, llama, tmp_path) as gateway:
        assert_counts_exactly(gateway)


def test_a_count_for_an_engine_that_cannot_count_is_marked(ollama_gateway):
    messages = sdk(ollama_gateway).messages.with_raw_response

    counted = messages.count_tokens(model=ollama_gateway.client.model, **STORY)

    assert counted.headers["x-tacho-count"] == "estimated"
    assert counted.parse().input_tokens > 0


@either_path
@either_mode
def test_text_is_what_llama_cpp_itself_answers(llama, tmp_path, protocols, stream):
    direct = anthropic.Anthropic(base_url=llama.url, api_key="unused")
    # The cache changes the rounding in the logits, so it is made warm for both.
    for _ in range(2):
        expected = send(direct, stream, model=llama.model, **CHAT)

    with gateway_speaking(protocols, llama, tmp_path) as gateway:
        message, tokens = metered(gateway, stream, **CHAT)

    assert [block.text for block in message.content] == [expected.content[0].text]
    assert (message.stop_reason, tokens["output"]) == ("max_tokens", CHAT["max_tokens"])
    assert tokens["cached_input"] > 0
    # Only a relayed reply keeps the engine's id.
    assert message.id.startswith("chatcmpl-") == ("messages" in protocols)


def test_a_second_turn_hits_the_cache_of_llama_cpp(llama_gateway):
    request = {**ask("Name three rivers."), "system": "You teach geography.", "max_tokens": 8}

    first, before = metered(llama_gateway, True, **request)
    request["messages"] += [{"role": "assistant", "content": first.content}, *STORY["messages"]]
    _, after = metered(llama_gateway, True, **request)

    assert after["cached_input"] >= before["input"]


@either_mode
def test_chat_is_translated_for_an_upstream_that_has_only_messages(llama, tmp_path, stream):
    with gateway_speaking(["messages"], llama, tmp_path) as gateway:
        chat = gateway.client.sdk.chat.completions

        def complete(request):
            request = {**request, "model": llama.model, "temperature": 0}
            if not stream:
                return chat.create(**request)
            with chat.stream(**request, stream_options={"include_usage": True}) as it:
                return it.get_final_completion()

        (called,) = complete(TOOL_CALL).choices
        answer = complete(SHORT_ANSWER)
        receipt = gateway.receipts()[0]

    assert called.finish_reason == "tool_calls"
    assert called.message.tool_calls[0].function.name == "get_weather"
    assert "Paris" in called.message.tool_calls[0].function.arguments
    assert answer.choices[0].finish_reason == "stop"
    assert "Paris" in answer.choices[0].message.content
    assert_metered(receipt, "/v1/chat/completions", stream)
    usage, tokens = answer.usage, receipt["tokens"]
    assert (usage.prompt_tokens, usage.completion_tokens) == (tokens["input"], tokens["output"])
    assert usage.prompt_tokens_details.cached_tokens == tokens["cached_input"]


def test_models_are_listed_in_anthropics_shape(llama_gateway):
    models = sdk(llama_gateway).models

    (model,) = models.list()

    assert (model.type, model.id, model.display_name) == ("model", "smol", "smol")
    assert model.created_at.tzinfo
    assert models.retrieve("smol") == model


def test_advice_that_is_left_out_is_named(llama_gateway):
    messages = sdk(llama_gateway).messages.with_raw_response

    reply = messages.create(model="smol", **CHAT, cache_control={"type": "ephemeral"})

    assert reply.headers["x-tacho-ignored"] == "cache_control"


@either_mode
def test_bad_key(llama_gateway, stream):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        send(sdk(llama_gateway, api_key="not-a-key"), stream, model="smol", **CHAT)

    assert caught.value.body["error"]["type"] == "authentication_error"
    assert caught.value.request_id == caught.value.body["request_id"]
    assert llama_gateway.receipts() == []


@either_mode
def test_a_spent_budget_is_not_retried(llama_gateway, stream):
    llama_gateway.limit(SPENT)

    with pytest.raises(anthropic.RateLimitError) as caught:
        send(sdk(llama_gateway, max_retries=2), stream, model="smol", **CHAT)

    assert caught.value.body["error"]["type"] == "rate_limit_error"
    assert [refusal["code"] for refusal in llama_gateway.refusals()] == ["insufficient_quota"]


@either_mode
def test_a_hosted_tool_that_must_be_called_is_refused_by_name(llama_gateway, stream):
    tools = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    choice = {"type": "tool", "name": "web_search"}

    with pytest.raises(anthropic.BadRequestError, match=r"tool_choice.*hosted tool") as caught:
        send(sdk(llama_gateway), stream, model="smol", **CHAT, tools=tools, tool_choice=choice)

    assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert llama_gateway.receipts() == []


@either_path
def test_context_overflow_has_the_words_that_clients_look_for(llama, tmp_path, protocols):
    request = {**ask("word " * 2 * CONTEXT_TOKENS), "max_tokens": 1}

    with (
        gateway_speaking(protocols, llama, tmp_path) as gateway,
        pytest.raises(anthropic.BadRequestError, match="prompt is too long"),
    ):
        send(sdk(gateway), True, model="smol", **request)


@either_path
def test_engine_killed_mid_stream(tmp_path, protocols):
    with (
        LlamaCpp(tmp_path / "engine", "--ignore-eos") as engine,
        gateway_speaking(protocols, engine, tmp_path) as gateway,
        sdk(gateway).messages.stream(model="smol", **STORY, max_tokens=1500, **GREEDY) as events,
    ):
        assert len(list(islice(events.text_stream, 5))) == 5
        engine.kill()

        with pytest.raises(anthropic.APIStatusError) as caught:
            events.get_final_message()

        assert caught.value.body["error"]["type"] == "api_error"
        receipt = gateway.receipt(events.request_id)
        assert (receipt["outcome"], receipt["error"]["code"]) == ("failed", "upstream_stream_cut")
        assert receipt["tokens"]["output"] >= 4
