"""Clients that keep calling, streaming and blocking, while a test disturbs the gateway."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import openai

from harness.calls import Client, Json
from harness.gateway import Gateway
from harness.process import PATIENCE_S
from harness.requests import ask

TOKENS = 12
MOST_CALLS_EACH = 200


@dataclass
class Call:
    """What one client saw."""

    stream: bool
    request_id: str | None = None
    text: str = ""
    error: openai.APIError | None = None


class Traffic:
    def __init__(self, gateway: Gateway, clients: int) -> None:
        self.calls: list[Call] = []
        self._client = gateway.client
        self._progress = threading.Condition()
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(clients)
        self._callers = [self._pool.submit(self._keep_calling, it) for it in range(clients)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Lets the calls that have begun finish."""
        self._stop.set()
        self._pool.shutdown()
        for caller in self._callers:
            caller.result()

    def wait_for_more(self, calls: int) -> None:
        goal = len(self.calls) + calls
        with self._progress:
            assert self._progress.wait_for(lambda: len(self.calls) >= goal, PATIENCE_S)

    def _keep_calling(self, caller: int) -> None:
        for number in range(MOST_CALLS_EACH):
            if self._stop.is_set():
                return
            # No two prompts are alike, so that affinity does not keep them all on one engine.
            question = ask(f"{number}.{caller}: tell me a story.")
            seen = call(self._client, question, stream=caller % 2 == 0)
            with self._progress:
                self.calls.append(seen)
                self._progress.notify_all()


def call(client: Client, question: Json, stream: bool) -> Call:
    seen = Call(stream)
    try:
        response = client.start(
            **question, stream=stream, max_tokens=TOKENS, extra_body={"ignore_eos": True}
        )
        seen.request_id = response.headers["x-tacho-request-id"]
        if stream:
            for chunk in response.parse():
                seen.text += chunk.choices[0].delta.content or ""
        else:
            seen.text = response.parse().choices[0].message.content
    except openai.APIError as error:
        seen.error = error
    return seen


def one_receipt_each(gateway: Gateway, request_ids: Iterable[str]) -> dict[str, Json]:
    """The ledger by request, which must hold these requests once each and no others."""
    receipts = gateway.receipts()
    assert sorted(receipt["id"] for receipt in receipts) == sorted(request_ids)
    return {receipt["id"]: receipt for receipt in receipts}
