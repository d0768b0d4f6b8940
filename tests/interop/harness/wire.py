"""Calls by plain HTTP, and what a reply says in any protocol, streamed or not."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import httpx2

from harness.calls import Json
from harness.process import PATIENCE_S

CHAT, COMPLETIONS = "/chat/completions", "/completions"
MESSAGES, RESPONSES = "/messages", "/responses"


@dataclass
class Exchange:
    route: str
    status: int
    headers: Mapping[str, str]
    is_streamed: bool
    # The body of a blocking reply, or the events of a stream.
    documents: list[Json]

    @property
    def request_id(self) -> str:
        return self.headers["x-tacho-request-id"]

    def error(self) -> Any:
        """An error in the body, or in the stream. SGLang's is the document itself."""
        for document in self.documents:
            if document.get("object") == "error":
                return document
            if error := document.get("error") or document.get("response", {}).get("error"):
                return error
        return None

    def text(self) -> str:
        """The text of every choice, with each tool call's name and arguments in their place."""
        pieces = sorted(self._pieces(), key=lambda piece: piece[0])
        return "".join(text or "" for _, text in pieces)

    def endings(self) -> list[str]:
        if self.route == MESSAGES:
            reasons = (it.get("delta", it).get("stop_reason") for it in self.documents)
        elif self.route == RESPONSES:
            reasons = (it.get("response", it).get("status") for it in self.documents[-1:])
        else:
            reasons = (choice.get("finish_reason") for choice in self._choices())
        return sorted(filter(None, reasons))

    def counts(self) -> tuple[int, int]:
        """The tokens of the whole prompt, cached or not, and of the output."""
        usage: Json = {}
        for document in self.documents:
            inner = document.get("message") or document.get("response") or document
            usage |= {name: it for name, it in (inner.get("usage") or {}).items() if it is not None}
        if self.route in (CHAT, COMPLETIONS):
            return usage["prompt_tokens"], usage["completion_tokens"]
        parts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        return sum(usage.get(name, 0) for name in parts), usage["output_tokens"]

    def _choices(self) -> Iterator[Json]:
        return (choice for document in self.documents for choice in document.get("choices", []))

    def _pieces(self) -> Iterator[tuple[int, str | None]]:
        if self.route in (CHAT, COMPLETIONS):
            for choice in self._choices():
                message = choice.get("message") or choice.get("delta") or {}
                yield choice["index"], choice.get("text") or message.get("content")
                for call in message.get("tool_calls") or []:
                    yield choice["index"], call["function"].get("name")
                    yield choice["index"], call["function"].get("arguments")
        elif not self.is_streamed:
            (body,) = self.documents
            for item in body["content" if self.route == MESSAGES else "output"]:
                yield from ((0, part.get("text")) for part in item.get("content") or [item])
        else:
            for event in self.documents:
                if event["type"] == "content_block_delta":
                    yield 0, event["delta"].get("text")
                elif event["type"] == "response.output_text.delta":
                    yield 0, event["delta"]


def post(base_url: str, key: str, route: str, body: Json) -> Exchange:
    headers = {"authorization": f"Bearer {key}", "anthropic-version": "2023-06-01"}
    reply = httpx2.post(base_url + route, json=body, headers=headers, timeout=PATIENCE_S)
    is_streamed = reply.headers["content-type"].startswith("text/event-stream")
    if is_streamed:
        lines = (line[5:].strip() for line in reply.text.split("\n") if line.startswith("data:"))
        documents = [json.loads(line) for line in lines if line != "[DONE]"]
    else:
        documents = [reply.json()]
    return Exchange(route, reply.status_code, reply.headers, is_streamed, documents)
