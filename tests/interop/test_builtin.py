"""The built-in engine with a real model, as the official SDK meets it through the gateway."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from harness.engines import BUILTIN_MODEL as MODEL


class Weather(pydantic.BaseModel):
    """Tells the weather in a city."""

    city: Literal["Paris", "Tokyo"]
    is_metric: bool


def ask(text):
    return {"model": MODEL, "temperature": 0, "messages": [{"role": "user", "content": text}]}


def test_a_stream_adds_up_to_the_blocking_reply_and_its_receipt(builtin):
    # The vocabulary has these characters only in parts.
    forced = {"name": "text", "schema": {"const": "薔薇 🦩"}}
    answer = {"type": "json_schema", "json_schema": forced}
    request = {**ask("Hi"), "response_format": answer, "logprobs": True}
    whole = builtin.client.generate(**request)
    with builtin.client.sdk.chat.completions.stream(**request) as stream:
        (streamed,) = [event for event in stream if event.type == "content.done"]

    assert streamed.content == whole.body["choices"][0]["message"]["content"]
    assert streamed.content == '"薔薇 🦩"'
    tokens = builtin.receipt(whole.request_id)["tokens"]
    assert tokens["output"] == len(whole.body["choices"][0]["logprobs"]["content"])


def test_the_sdk_parses_a_structured_answer(builtin):
    request = ask("I live in Tokyo and use metres. Answer in JSON.")

    reply = builtin.client.sdk.chat.completions.parse(**request, response_format=Weather)

    assert isinstance(reply.choices[0].message.parsed, Weather)


def test_a_tool_call_makes_the_round_trip_though_the_template_has_no_tools(builtin):
    sdk, request = builtin.client.sdk, ask("What is the weather in Tokyo?")
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    forced = {"tool_choice": "required", "parallel_tool_calls": False}

    with sdk.chat.completions.stream(**request, tools=tools, **forced) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Tokyo."}
    request["messages"] += [choice.message, result]
    answer = sdk.chat.completions.create(**request, tools=tools, tool_choice="none", max_tokens=30)

    assert choice.finish_reason == "tool_calls"
    assert json.loads(call.function.arguments)["city"] == "Tokyo"
    assert answer.choices[0].message.content
    assert answer.usage.prompt_tokens_details.cached_tokens > 0


def test_a_parameter_that_is_not_implemented_raises(builtin):
    with pytest.raises(openai.BadRequestError) as raised:
        builtin.client.sdk.chat.completions.create(**ask("Hi"), extra_body={"mirostat": 2})

    assert (raised.value.code, raised.value.param) == ("unsupported_parameter", "mirostat")
