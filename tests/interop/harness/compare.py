"""Sends one request to an engine twice: directly, and through the gateway."""

import re
from collections.abc import Iterator
from typing import Any

from harness.calls import Json, Reply
from harness.engines import Engine, LlamaCpp
from harness.gateway import Gateway
from harness.requests import uncached

VARYING_FIELDS = ("id", "created", "created_at", "completed_at")
VARYING_SUFFIXES = ("_ms", "_per_second")


def both_ways(engine: Engine, gateway: Gateway, request: Json) -> tuple[Reply, Reply]:
    """The engine's own reply and the gateway's, from the same state of the prompt cache."""
    if isinstance(engine, LlamaCpp):
        request = uncached(request)
    else:
        # Ollama's cache cannot be turned off, so it is made warm for both.
        engine.client.generate(**{**request, "max_tokens": 1})
    return engine.client.generate(**request), gateway.client.generate(**request)


def steady(value: Any) -> Any:
    """Puts its type in place of each id, date and duration, so that a lost one still shows."""
    if isinstance(value, list):
        return [steady(item) for item in value]
    if isinstance(value, dict):
        return {
            key: type(item).__name__ if varies(key) else steady(item) for key, item in value.items()
        }
    return value


def varies(key: str) -> bool:
    return key in VARYING_FIELDS or key.endswith(VARYING_SUFFIXES)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value by its path, but for nulls. An id, a date or a duration is only `True`."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(True if item is not None and varies(key) else item, f"{path}.{key}")
    elif value is not None:
        yield path, value


def fields_in(documents: list[Json]) -> set[str]:
    """The members that have a value anywhere in a stream."""
    return {re.sub(r"\[\d+\]", "", path) for path, _ in leaves(documents)}
