"""The real tokens of a workload's prompts."""

from collections.abc import Sequence
from typing import Any

import httpx2

from harness.calls import Json
from harness.engines import LlamaCpp
from routing.workload import Conversation


class Prompts:
    def __init__(self, conversations: Sequence[Conversation], tokeniser: LlamaCpp) -> None:
        turns = [turn for conversation in conversations for turn in conversation]
        self._tokens = {key(turn.messages): tokenise(turn.messages, tokeniser) for turn in turns}
        self.total = sum(map(len, self._tokens.values()))
        self.last_turns = sum(len(self.tokens(each[-1].messages)) for each in conversations)
        # What one unlimited cache would compute, in any order of arrival, and hold at the end.
        self.distinct = distinct_tokens(list(self._tokens.values()))

    def tokens(self, messages: list[Json]) -> list[int]:
        return self._tokens[key(messages)]


def key(messages: list[Json]) -> tuple[str, ...]:
    return tuple(message["content"] for message in messages)


def tokenise(messages: list[Json], llama: LlamaCpp) -> list[int]:
    def post(route: str, **body: Any) -> Any:
        return httpx2.post(f"{llama.url}/{route}", json=body).raise_for_status().json()

    text = post("apply-template", messages=messages)["prompt"]
    tokens: list[int] = post("tokenize", content=text)["tokens"]
    return tokens


def distinct_tokens(prompts: list[list[int]]) -> int:
    """The number of nodes in the prompts' prefix tree."""
    nodes: dict[tuple[int, int], int] = {}
    for prompt in prompts:
        node = 0
        for token in prompt:
            node = nodes.setdefault((node, token), len(nodes) + 1)
    return len(nodes)
