"""Sends one request to an engine twice: directly, and through the gateway."""

from typing import Any

from harness.calls import Json, Reply
from harness.engines import Engine, LlamaCpp
from harness.gateway import Gateway
from harness.requests import uncached

VARYING_FIELDS = ("id", "created")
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
