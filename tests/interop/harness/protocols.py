"""What the tests of Messages and of Responses share."""

from pathlib import Path
from typing import Literal

import pydantic

from harness.calls import Json
from harness.engines import Engine
from harness.gateway import Gateway, upstreams_config

# The built-in engine reuses only whole pages of a prompt.
PAGE_TOKENS = 16

QUESTION = "What is the weather in Tokyo?"
FORECAST = "It is snowing in Tokyo."
SPENT: Json = {"budgets": [{"tokens": 0, "per": "day"}]}


class Weather(pydantic.BaseModel):
    """It has no free text, so any model that is held to it comes to an end."""

    model_config = pydantic.ConfigDict(extra="forbid")

    city: Literal["Paris", "Tokyo"]
    is_metric: bool


def gateway_speaking(protocols: list[str], engine: Engine, folder: Path) -> Gateway:
    """A gateway that sends the engine these protocols as they are, and translates the others."""
    config = f"{upstreams_config(engine=engine)}protocols = {protocols}\n"
    return Gateway.configured(config, folder / "gateway", engine.model)


def assert_metered(receipt: Json, route: str, stream: bool) -> None:
    """For a reply of several tokens."""
    assert (receipt["route"], receipt["stream"], receipt["outcome"]) == (route, stream, "ok")
    assert receipt["latency"]["ttft_source"] == "gateway"
    assert receipt["latency"]["ttft_ms"] is not None
    assert receipt["latency"]["itl_ms"]["mean"] is not None
