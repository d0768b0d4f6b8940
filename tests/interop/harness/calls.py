"""Calls through the official SDK, with the replies as the JSON that was on the wire."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import httpx2
import openai

from harness.process import PATIENCE_S

Json = dict[str, Any]


@dataclass
class Reply:
    headers: Mapping[str, str]
    # The body of a blocking reply, or the chunks of a stream.
    documents: list[Json]

    @property
    def request_id(self) -> str:
        return self.headers["x-tacho-request-id"]

    @property
    def body(self) -> Json:
        (body,) = self.documents
        return body

    def last(self, field: str) -> Json:
        """The final `usage` or `timings`, whichever chunk has it."""
        value: Json = [document[field] for document in self.documents if document.get(field)][-1]
        return value


class Client:
    def __init__(
        self, base_url: str, key: str, model: str, http: httpx2.Client | None = None
    ) -> None:
        # A retry would hide a failure and leave a second receipt.
        self.sdk = openai.OpenAI(
            base_url=base_url, api_key=key, max_retries=0, timeout=PATIENCE_S, http_client=http
        )
        self.model = model

    def start(self, **request: Any) -> Any:
        """The SDK's raw response: a chat if there are `messages`, else a completion."""
        route = self.sdk.chat.completions if "messages" in request else self.sdk.completions
        return route.with_raw_response.create(**{"model": self.model, "temperature": 0, **request})

    def generate(self, **request: Any) -> Reply:
        response = self.start(**request)
        parsed = response.parse()
        documents = parsed if request.get("stream") else [parsed]
        # The SDK's models keep unknown fields, and tell a null from a field that was not sent.
        return Reply(response.headers, [item.to_dict(warnings=False) for item in documents])
