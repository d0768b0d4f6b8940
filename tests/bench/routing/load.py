"""Holds all the conversations at once, and measures each turn as its client sees it."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from harness.calls import Client
from harness.requests import STREAM_WITH_USAGE
from routing.workload import Conversation, Turn

REPLY = {"max_tokens": 8, "extra_body": {"ignore_eos": True}, **STREAM_WITH_USAGE}


@dataclass(frozen=True)
class Sample:
    prompt_tokens: int
    cached_tokens: int
    ttft_ms: float


def converse(client: Client, conversations: list[Conversation]) -> list[Sample]:
    with ThreadPoolExecutor(len(conversations)) as pool:
        held = pool.map(partial(hold, client), conversations)
        return [sample for samples in held for sample in samples]


def hold(client: Client, conversation: Conversation) -> list[Sample]:
    return [take(client, turn) for turn in conversation]


def take(client: Client, turn: Turn) -> Sample:
    time.sleep(turn.wait_s)
    sent = time.monotonic()
    chunks = client.start(messages=turn.messages, **REPLY).parse()
    timed = [(time.monotonic(), chunk) for chunk in chunks]
    first_text = next(at for at, chunk in timed if chunk.choices and chunk.choices[0].delta.content)
    usage = timed[-1][1].usage
    cached = usage.prompt_tokens_details.cached_tokens
    return Sample(usage.prompt_tokens, cached, 1000 * (first_text - sent))
