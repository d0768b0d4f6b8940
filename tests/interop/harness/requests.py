"""Requests that several tests share."""

import json

from harness.calls import Json


def ask(text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}]}


STORY = ask("Write a long story about a lighthouse keeper.")
CHAT = {**STORY, "max_tokens": 12}
COMPLETION = {"prompt": "Write a long story about a lighthouse keeper.\n\nOnce", "max_tokens": 12}
ROUTES = {"/v1/chat/completions": CHAT, "/v1/completions": COMPLETION}
STREAM_WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def after_examples(question: str, examples: dict[str, Json]) -> Json:
    """So small a model does as it is shown, not as it is told."""
    turns: list[Json] = []
    for asked, answer in examples.items():
        turns += [{"role": "user", "content": asked}, {"role": "assistant", **answer}]
    return {"messages": turns + ask(question)["messages"]}


def weather_call(city: str) -> Json:
    function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
    return {"tool_calls": [{"id": city, "type": "function", "function": function}]}


SHORT_ANSWER = after_examples(
    "Capital of France?",
    {"Capital of Italy?": {"content": "Rome."}, "Capital of Spain?": {"content": "Madrid."}},
)

TOOL_CALL = {
    **after_examples(
        "Weather in Paris?",
        {"Weather in Rome?": weather_call("Rome"), "Weather in Oslo?": weather_call("Oslo")},
    ),
    "max_tokens": 96,
    "tool_choice": "required",
    "tools": [
        {
            "type": "function",
            "function": {
                "name": "get_weather",
                "parameters": {
                    "type": "object",
                    "properties": {"city": {"type": "string"}},
                    "required": ["city"],
                },
            },
        }
    ],
}


def exactly(tokens: int) -> Json:
    """A chat for which llama.cpp generates just so many tokens."""
    return {**STORY, "max_tokens": tokens, "extra_body": {"ignore_eos": True}}


def uncached(request: Json) -> Json:
    """llama.cpp's cache changes the counts that it reports and the rounding in its logits."""
    return {**request, "extra_body": {**request.get("extra_body", {}), "cache_prompt": False}}
