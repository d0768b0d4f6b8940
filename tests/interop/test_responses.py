"""OpenAI's Responses, as its official SDK and its agents SDK meet it before real engines."""

import asyncio
from itertools import islice
from typing import Literal

import openai
import pytest

import agents
from harness.engines import LlamaCpp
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
from harness.requests import SHORT_ANSWER

ROUTE = "/v1/responses"
STORY = {"model": "smol", "input": "Write a long story about a lighthouse keeper."}
TOOLS = [
    {
        "type": "function",
        "name": "weather",
        "parameters": Weather.model_json_schema(),
        "strict": True,
    }
]

# Its traces go to OpenAI.
agents.set_tracing_disabled(True)

either_mode = pytest.mark.parametrize("stream", [False, True], ids=["blocking", "stream"])
either_path = pytest.mark.parametrize(
    "protocols", [["chat"], ["chat", "responses"]], ids=["translated", "native"]
)


def open_stream(client, is_native, **request):
    """llama.cpp's own events have no `content_index`, without which the SDK's accumulator fails."""
    if is_native:
        return client.responses.create(**request, temperature=0, stream=True)
    return client.responses.stream(**request, temperature=0)


def send(client, stream, is_native=False, **request):
    """The whole response, which a stream must add up to."""
    if not stream:
        return client.responses.parse(**request, temperature=0)
    with open_stream(client, is_native, **request) as opened:
        events = list(opened)
    # The SDK's `get_final_response` raises after `response.incomplete`.
    response = events[-1].response
    deltas = (event.delta for event in events if event.type == "response.output_text.delta")
    assert "".join(deltas) == response.output_text
    return response


def counts(usage):
    return usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens


def charged(*receipts):
    names = ("input", "cached_input", "output")
    return tuple(sum(receipt["tokens"][name] for receipt in receipts) for name in names)


def metered(gateway, stream, **request):
    """A response and the counts in its receipt, which must agree with its usage."""
    response = send(gateway.client.sdk, stream, model=gateway.client.model, **request)
    receipt = gateway.receipts()[0]
    assert_metered(receipt, ROUTE, stream)
    assert counts(response.usage) == charged(receipt)
    return response, receipt["tokens"]


def run_agent(gateway, stream, question, **options):
    async def run():
        settings = {"api_key": gateway.key, "max_retries": 0, "timeout": PATIENCE_S}
        async with openai.AsyncOpenAI(base_url=gateway.base_url, **settings) as client:
            model = agents.OpenAIResponsesModel(gateway.client.model, client)
            agent = agents.Agent(name="Forecaster", model=model, **options)
            if not stream:
                return await agents.Runner.run(agent, question)
            result = agents.Runner.run_streamed(agent, question)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run())


@either_mode
def test_a_tool_call_makes_the_round_trip_and_keeps_its_prefix(builtin, stream):
    # Each mode has its own instructions, so that neither finds the other's in the cache.
    turns = [{"role": "user", "content": QUESTION}]
    request = {"input": turns, "instructions": f"Streaming: {stream}.", "tools": TOOLS}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}

    first, before = metered(builtin, stream, **request, **forced, max_output_tokens=200)
    (call,) = first.output
    turns += [call, {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}]
    second, after = metered(builtin, stream, **request, tool_choice="none", max_output_tokens=8)

    assert (first.status, call.type, call.name) == ("completed", "function_call", "weather")
    Weather.model_validate_json(call.arguments)
    assert second.output_text
    assert before["cached_input"] < before["input"] - PAGE_TOKENS < after["cached_input"]


@either_mode
def test_the_sdk_parses_a_structured_answer(builtin, stream):
    question = "I live in Tokyo and use metres. Answer in JSON."

    response, _ = metered(builtin, stream, input=question, text_format=Weather)

    assert response.status == "completed"
    assert isinstance(response.output_parsed, Weather)


@either_mode
def test_an_agent_calls_its_tool_and_gives_a_structured_answer(builtin, stream):
    asked = []

    # So small a model would call it again and again.
    @agents.function_tool(is_enabled=lambda *_: not asked)
    def weather(city: Literal["Paris", "Tokyo"]) -> str:
        """Tells the weather in a city."""
        asked.append(city)
        return FORECAST

    # The SDK lifts `tool_choice` once the tool has been called.
    settings = agents.ModelSettings(
        temperature=0, tool_choice="required", parallel_tool_calls=False, max_tokens=200
    )

    result = run_agent(
        builtin, stream, QUESTION, tools=[weather], output_type=Weather, model_settings=settings
    )

    assert len(asked) == 1
    assert FORECAST in [item.get("output") for item in result.to_input_list()]
    assert isinstance(result.final_output, Weather)
    receipts = builtin.receipts()[:2]
    for receipt in receipts:
        assert_metered(receipt, ROUTE, stream)
    assert counts(result.context_wrapper.usage) == charged(*receipts)


@either_mode
def test_an_agent_gets_text_from_llama_cpp(llama_gateway, stream):
    settings = agents.ModelSettings(temperature=0, max_tokens=100)

    result = run_agent(llama_gateway, stream, SHORT_ANSWER["messages"], model_settings=settings)

    assert "Paris" in result.final_output
    assert counts(result.context_wrapper.usage) == charged(*llama_gateway.receipts())


@either_path
@either_mode
def test_text_is_what_llama_cpp_itself_answers(llama, tmp_path, protocols, stream):
    request = {"input": STORY["input"], "max_output_tokens": 12}
    is_native = "responses" in protocols
    # The cache changes the rounding in the logits, so it is made warm for both.
    for _ in range(2):
        expected = send(llama.client.sdk, False, model=llama.model, **request)

    with gateway_speaking(protocols, llama, tmp_path) as gateway:
        response, tokens = metered(gateway, stream, is_native=is_native, **request)

    assert response.output_text == expected.output_text
    assert tokens["output"] == 12
    assert tokens["cached_input"] > 0
    # llama.cpp calls a reply complete though the cap cut it.
    assert response.status == (expected.status if is_native else "incomplete")


def test_a_second_turn_hits_the_cache_of_llama_cpp(llama_gateway):
    turns = [{"role": "user", "content": "Name three mountains."}]
    request = {"input": turns, "instructions": "You guide climbers.", "max_output_tokens": 8}

    first, before = metered(llama_gateway, True, **request)
    turns += [*first.output, {"role": "user", "content": "Which is the highest?"}]
    _, after = metered(llama_gateway, True, **request)

    assert after["cached_input"] >= before["input"]


@either_mode
def test_bad_key(llama_gateway, stream):
    with pytest.raises(openai.AuthenticationError) as caught:
        send(llama_gateway.client.sdk.with_options(api_key="not-a-key"), stream, **STORY)

    assert caught.value.code == "invalid_api_key"
    assert llama_gateway.receipts() == []


@either_mode
def test_a_spent_budget_is_not_retried(llama_gateway, stream):
    llama_gateway.limit(SPENT)

    with pytest.raises(openai.RateLimitError) as caught:
        send(llama_gateway.client.sdk.with_options(max_retries=2), stream, **STORY)

    assert caught.value.code == "insufficient_quota"
    assert len(llama_gateway.refusals()) == 1


@either_mode
def test_what_cannot_be_translated_is_refused_by_name(llama_gateway, stream):
    for name, field in {
        "background": {"background": True},
        "tool_choice": {
            "tools": [*TOOLS, {"type": "web_search"}],
            "tool_choice": {"type": "web_search"},
        },
    }.items():
        with pytest.raises(openai.BadRequestError) as caught:
            send(llama_gateway.client.sdk, stream, **STORY, **field)
        assert (caught.value.code, caught.value.param) == ("unsupported_parameter", name)

    with pytest.raises(openai.BadRequestError) as caught:
        send(llama_gateway.client.sdk, stream, **STORY, previous_response_id="resp_1")
    assert caught.value.code == "previous_response_not_found"
    assert caught.value.param == "previous_response_id"
    assert llama_gateway.receipts() == []


@either_path
def test_engine_killed_mid_stream(tmp_path, protocols):
    is_native = "responses" in protocols
    with (
        LlamaCpp(tmp_path / "engine", "--ignore-eos") as engine,
        gateway_speaking(protocols, engine, tmp_path) as gateway,
        open_stream(gateway.client.sdk, is_native, **STORY, max_output_tokens=1500) as events,
    ):
        deltas = (event for event in events if event.type == "response.output_text.delta")
        assert len(list(islice(deltas, 5))) == 5
        engine.kill()

        with pytest.raises(openai.APIError) as caught:
            list(deltas)

        assert caught.value.code == "upstream_stream_cut"
        (receipt,) = gateway.receipts()
        assert (receipt["outcome"], receipt["error"]["code"]) == ("failed", "upstream_stream_cut")
        assert receipt["tokens"]["output"] >= 4
