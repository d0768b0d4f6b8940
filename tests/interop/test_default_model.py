"""The default model, with its default sampling, chats sensibly and calls tools."""

import json

import openai
import pytest

from harness.engines import Builtin

pytestmark = pytest.mark.full(part="engine")

MODEL = "ibm-granite/granite-4.0-350m"
CHOICES = 4


def tool(name, description, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool("get_weather", "Get the current weather in a city", city="string"),
    tool("add", "Add two numbers", a="number", b="number"),
]


def test_it_answers_briefly_and_calls_the_right_tool(tmp_path):
    with Builtin(tmp_path, MODEL) as engine:
        client = openai.OpenAI(base_url=engine.url + "/v1", api_key="none", max_retries=0)

        def choices(question, **more):
            messages = [{"role": "user", "content": question}]
            return client.chat.completions.create(
                model=MODEL, messages=messages, max_tokens=64, n=CHOICES, seed=1, **more
            ).choices

        for question, answer in [
            ("Hello", "hello"),
            ("What is the capital of France?", "paris"),
            ("What is 12 + 30?", "42"),
            ("Translate 'thank you' to German.", "danke"),
            ("Name the largest planet.", "jupiter"),
        ]:
            for choice in choices(question):
                assert choice.finish_reason == "stop"
                assert answer in choice.message.content.lower()

        for question, name, arguments in [
            ("What's the weather in Oslo?", "get_weather", {"city": "Oslo"}),
            ("Add 1234 and 987.", "add", {"a": 1234, "b": 987}),
        ]:
            for choice in choices(question, tools=TOOLS):
                (call,) = choice.message.tool_calls
                assert (call.function.name, json.loads(call.function.arguments)) == (
                    name,
                    arguments,
                )
