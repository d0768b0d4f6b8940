"""A blocking reply that Tacho makes of a stream is what the official SDKs make of that stream.

A translated response is also checked against the Open Responses schema. The streams are seeded.
"""

import json
import random

import anthropic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from openresponses_types import types as open_responses

from harness.compare import leaves
from harness.gateway import Gateway
from harness.requests import ask
from harness.wire import CHAT, MESSAGES, RESPONSES, post

SEEDS = range(60)
HEAD = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
USAGE = {"prompt_tokens": 5, "completion_tokens": 9, "total_tokens": 14}


@pytest.fixture
def gateway(scripted, tmp_path):
    config = f"""
        [routing]
        retries = 0
        [[upstreams]]
        name = "engine"
        url = "{scripted.url}"
        kind = "compatible"
        protocols = ["chat", "messages"]
        [[models]]
        name = "m"
        upstreams = ["engine"]"""
    with Gateway.configured(config, tmp_path / "gateway") as it:
        yield it


def pieces(text, rng):
    cuts = sorted(rng.sample(range(1, len(text)), min(3, len(text) - 1)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def words(rng):
    """Few letters, so that pieces often repeat."""
    return "".join(rng.choices('aaa é"\n🙂', k=rng.randint(2, 6)))


def chat_deltas(rng):
    """Those of one choice, and its finish reason."""
    deltas = [{"role": "assistant"}]
    if rng.random() < 0.5:
        detail = {"type": "reasoning.text", "index": 0}
        for piece in pieces(words(rng), rng):
            deltas += [{"reasoning": piece, "reasoning_details": [{**detail, "text": piece}]}]
        deltas += [{"reasoning_details": [{**detail, "signature": "c2ln"}]}]
    deltas += [{"content": piece} for piece in pieces(words(rng), rng)]
    calls = rng.randint(0, 2)
    for index in range(calls):
        head = {"id": f"call_{index}", "type": "function", "function": {"name": "ls"}}
        arguments = pieces(json.dumps({"path": words(rng)}), rng)
        fragments = [head, *({"function": {"arguments": piece}} for piece in arguments)]
        deltas += [{"tool_calls": [{"index": index, **fragment}]} for fragment in fragments]
    return deltas, "tool_calls" if calls else rng.choice(["stop", "length"])


def chat_stream(rng, choices):
    queues = []
    for index in range(choices):
        deltas, reason = chat_deltas(rng)
        queue = [{"index": index, "delta": delta} for delta in deltas]
        for choice in (it for it in queue if "content" in it["delta"]):
            token = {"token": choice["delta"]["content"], "logprob": -0.5, "top_logprobs": []}
            choice["logprobs"] = {"content": [token]}
        queues.append([*queue, {"index": index, "delta": {}, "finish_reason": reason}])
    # The SDK needs each choice to begin in order.
    chunks = [queue.pop(0) for queue in queues]
    while queues := [queue for queue in queues if queue]:
        chunks.append(rng.choice(queues).pop(0))
    return [*({**HEAD, "choices": [it]} for it in chunks), {**HEAD, "choices": [], "usage": USAGE}]


def message_stream(rng):
    def block():
        kind = rng.choice(["text", "thinking", "tool_use"])
        if kind == "tool_use":
            arguments = pieces(json.dumps({"path": words(rng)}), rng)
            deltas = [{"type": "input_json_delta", "partial_json": it} for it in arguments]
            return {"type": kind, "id": "t1", "name": "ls", "input": {}}, deltas
        deltas = [{"type": f"{kind}_delta", kind: it} for it in pieces(words(rng), rng)]
        if kind == "thinking":
            signed = {"type": "signature_delta", "signature": "c2ln"}
            return {"type": kind, kind: "", "signature": ""}, [*deltas, signed]
        place = {"document_index": 0, "start_char_index": 0, "end_char_index": 1}
        citation = {"type": "char_location", "cited_text": "a", **place}
        cited = [{"type": "citations_delta", "citation": citation}] * rng.randint(0, 2)
        return {"type": kind, kind: ""}, deltas + cited

    usage = {"input_tokens": 5, "cache_read_input_tokens": 7, "output_tokens": 1}
    message = {"id": "m1", "type": "message", "role": "assistant", "model": "m", "content": []}
    events = [{"type": "message_start", "message": {**message, "usage": usage}}]
    for index in range(rng.randint(1, 4)):
        start, deltas = block()
        events += [{"type": "content_block_start", "index": index, "content_block": start}]
        events += [{"type": "content_block_delta", "index": index, "delta": it} for it in deltas]
        events += [{"type": "content_block_stop", "index": index}]
    ending = {"stop_reason": "stop_sequence", "stop_sequence": "END"}
    last_usage = {"output_tokens": 9, **rng.choice([{}, {"input_tokens": 6}])}
    events += [{"type": "message_delta", "delta": ending, "usage": last_usage}]
    return [*events, {"type": "message_stop"}]


def call(gateway, route, **request):
    return post(gateway.base_url, gateway.key, route, {"model": "m", **request})


def test_chat_is_reassembled_as_by_openais_sdk(gateway):
    for seed in SEEDS:
        rng = random.Random(seed)
        choices = rng.randint(1, 3)
        events = chat_stream(rng, choices)
        state = ChatCompletionStreamState()
        for event in events:
            state.handle_chunk(ChatCompletionChunk.construct(**event))
        expected = state.current_completion_snapshot.to_dict(warnings=False)
        # The SDK keeps the index of a call, which a blocking reply does not have.
        for choice in expected["choices"]:
            for made in choice["message"].get("tool_calls") or []:
                del made["index"]

        (reply,) = call(gateway, CHAT, **ask("Hi"), n=choices, events=events).documents
        assert dict(leaves(reply)) == dict(leaves(expected)), seed


def test_a_message_is_reassembled_as_by_anthropics_sdk(gateway, scripted):
    sdk = anthropic.Anthropic(base_url=scripted.url.removesuffix("/v1"), api_key="unused")
    for seed in SEEDS:
        events = message_stream(random.Random(seed))
        request = {**ask("Hi"), "max_tokens": 9}
        with sdk.messages.stream(model="m", **request, extra_body={"events": events}) as stream:
            expected = stream.get_final_message().to_dict(warnings=False)

        (reply,) = call(gateway, MESSAGES, **request, events=events).documents
        assert dict(leaves(reply)) == dict(leaves(expected)), seed


def schema_of(event_type):
    # Where the two differ, Tacho has OpenAI's names, which are those that clients read.
    name = event_type.replace("reasoning_text", "reasoning").replace("_", ".")
    return getattr(open_responses, name.title().replace(".", "") + "StreamingEvent")


def test_a_translated_response_meets_the_open_responses_schema(gateway):
    tools = [{"type": "function", "name": "ls"}, {"type": "web_search"}]
    choice = {"type": "allowed_tools", "tools": tools[:1]}
    endings = set()
    for seed in SEEDS:
        events = chat_stream(random.Random(seed), 1)
        request = {"input": "Hi", "tools": tools, "tool_choice": choice, "events": events}
        request["reasoning"] = {"effort": "low"}
        (reply,) = call(gateway, RESPONSES, **request).documents
        open_responses.ResponseResource.model_validate(reply)

        if seed % 5 == 0:
            events[-2:] = [{"error": {"message": "out of memory"}}]
        streamed = call(gateway, RESPONSES, **request, stream=True).documents
        for number, event in enumerate(streamed):
            as_specified = {**event, "type": event["type"].replace("reasoning_text", "reasoning")}
            assert schema_of(event["type"]).model_validate(as_specified).sequence_number == number
        endings.add(streamed[-1]["type"])
    assert endings == {"response.completed", "response.incomplete", "response.failed"}
