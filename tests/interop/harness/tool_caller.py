"""A scripted model for coding agents. It makes one tool call a turn, and then says that it is done.

It answers in chat, Messages or Responses, and refuses what providers refuse: a tool's name or a
call's id outside their rules, a call with no result, and a turn that has lost its signature.
"""

import json
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from harness.calls import Json
from harness.scripted import event

LAST_WORDS = "All the steps are done."
NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


@dataclass
class Step:
    # How the name of the tool ends, since one in a namespace has a prefix.
    tool: str
    arguments: Json


@dataclass
class Turn:
    """What a request holds, in any protocol."""

    tools: list[str]
    call_ids: list[str]
    results: dict[str, str]
    signatures: list[str]


class ToolCaller(ThreadingHTTPServer):
    def __init__(self, steps: Sequence[Step]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.steps = steps
        self.results: list[str] = []
        self.refusals: list[str] = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def next_call(self, turn: Turn) -> tuple[str, str] | None:
        """The name and the arguments. A `ValueError` is a refusal."""
        if bad := [it for it in turn.tools + turn.call_ids if not NAME.fullmatch(it)]:
            raise ValueError(f"invalid names: {bad}")
        if list(turn.results) != turn.call_ids:
            raise ValueError(f"the calls {turn.call_ids} have the results {list(turn.results)}")
        if turn.signatures != [signature(number) for number in range(len(turn.call_ids))]:
            raise ValueError(f"the calls {turn.call_ids} have the signatures {turn.signatures}")
        # An agent asks for a title or a summary with no tools.
        if not turn.tools:
            return None
        self.results = list(turn.results.values())
        if len(turn.call_ids) == len(self.steps):
            return None
        step = self.steps[len(turn.call_ids)]
        names = [name for name in turn.tools if name.endswith(step.tool)]
        if not names:
            raise ValueError(f"{step.tool} is not among {turn.tools}")
        return names[0], json.dumps(step.arguments)


class Handler(BaseHTTPRequestHandler):
    server: ToolCaller

    def do_GET(self) -> None:
        self._send(200, "application/json", b"{}")

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path not in PROTOCOLS:
            return self._send(404, "application/json", b"{}")
        read, write = PROTOCOLS[self.path]
        turn = read(request)
        try:
            call = self.server.next_call(turn)
        except ValueError as refusal:
            self.server.refusals.append(str(refusal))
            return self._send(400, "application/json", json.dumps({"error": str(refusal)}).encode())
        stream = b"".join(map(event, write(len(turn.call_ids), call)))
        return self._send(200, "text/event-stream", stream)

    def log_message(self, *_: Any) -> None:
        pass

    def _send(self, status: int, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(body)


def signature(number: int) -> str:
    return f"c2lnbmVk{number:04}"


def read_chat(request: Json) -> Turn:
    messages = request["messages"]
    calls = [call for message in messages for call in message.get("tool_calls", [])]
    return Turn(
        [tool["function"]["name"] for tool in request.get("tools", [])],
        [call["id"] for call in calls],
        {it["tool_call_id"]: str(it["content"]) for it in messages if it["role"] == "tool"},
        [it.get("extra_content", {}).get("google", {}).get("thought_signature") for it in calls],
    )


def write_chat(number: int, call: tuple[str, str] | None) -> Iterator[Json]:
    """As Gemini does, it signs the call, and ends it with `stop`."""
    delta: Json = {"content": LAST_WORDS}
    if call:
        function = {"name": call[0], "arguments": call[1]}
        signed = {"extra_content": {"google": {"thought_signature": signature(number)}}}
        made = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
        delta = {"tool_calls": [made | signed]}
    yield {"choices": [{"index": 0, "delta": delta}]}
    usage = {"prompt_tokens": 20_000, "completion_tokens": 9}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": usage}


def read_messages(request: Json) -> Turn:
    contents = (message["content"] for message in request["messages"])
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    return Turn(
        [tool["name"] for tool in request.get("tools", [])],
        [it["id"] for it in blocks if it["type"] == "tool_use"],
        {it["tool_use_id"]: str(it["content"]) for it in blocks if it["type"] == "tool_result"},
        [it["signature"] for it in blocks if it["type"] == "thinking"],
    )


def write_messages(number: int, call: tuple[str, str] | None) -> Iterator[Json]:
    blocks: list[list[Json]] = [
        [{"type": "text", "text": ""}, {"type": "text_delta", "text": LAST_WORDS}]
    ]
    if call:
        blocks = [
            [
                {"type": "thinking", "thinking": "", "signature": ""},
                {"type": "thinking_delta", "thinking": "A tool will tell."},
                {"type": "signature_delta", "signature": signature(number)},
            ],
            [
                {"type": "tool_use", "id": f"toolu_{number}", "name": call[0], "input": {}},
                {"type": "input_json_delta", "partial_json": call[1]},
            ],
        ]
    usage = {"input_tokens": 20_000, "output_tokens": 1}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "model"}
    yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
    for index, (start, *deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": it} for it in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": "tool_use" if call else "end_turn", "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 9}}
    yield {"type": "message_stop"}


def read_responses(request: Json) -> Turn:
    def of_type(kind: str) -> list[Json]:
        return [item for item in request["input"] if item.get("type") == kind]

    return Turn(
        [tool["name"] for tool in request.get("tools", []) if tool["type"] == "function"],
        [it["call_id"] for it in of_type("function_call")],
        {it["call_id"]: str(it["output"]) for it in of_type("function_call_output")},
        [it["encrypted_content"] for it in of_type("reasoning")],
    )


def write_responses(number: int, call: tuple[str, str] | None) -> Iterator[Json]:
    text = {"type": "output_text", "text": LAST_WORDS, "annotations": []}
    items: list[Json] = [{"type": "message", "id": "msg", "role": "assistant", "content": [text]}]
    if call:
        reasoning = {"type": "reasoning", "id": f"rs_{number}", "summary": []}
        made = {"type": "function_call", "id": f"fc_{number}", "call_id": f"call_{number}"}
        items = [
            {**reasoning, "encrypted_content": signature(number)},
            {**made, "name": call[0], "arguments": call[1]},
        ]
    response = {"id": f"resp_{number}", "object": "response", "model": "model"}
    yield {"type": "response.created", "response": response}
    for index, item in enumerate(items):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            yield {"type": "response.output_item.added", **place, "item": {**item, "content": []}}
            yield {"type": "response.output_text.delta", **place, "delta": LAST_WORDS}
        elif item["type"] == "function_call":
            yield {"type": "response.output_item.added", **place, "item": {**item, "arguments": ""}}
            yield {
                "type": "response.function_call_arguments.delta",
                **place,
                "delta": item["arguments"],
            }
        else:
            yield {"type": "response.output_item.added", **place, "item": reasoning}
        yield {"type": "response.output_item.done", **place, "item": item}
    usage = {"input_tokens": 20_000, "output_tokens": 9, "total_tokens": 20_009}
    whole = {**response, "status": "completed", "output": items, "usage": usage}
    yield {"type": "response.completed", "response": whole}


PROTOCOLS = {
    "/v1/chat/completions": (read_chat, write_chat),
    "/v1/messages": (read_messages, write_messages),
    "/v1/responses": (read_responses, write_responses),
}
