"""The examples in docs/clients.md run as printed, with the variables that it sets."""

import re
import sys
from pathlib import Path

from harness.engines import LlamaCpp
from harness.gateway import Gateway, upstreams_config
from harness.process import run

PAGE = Path(__file__).parents[2] / "docs" / "clients.md"
MODEL = '[[models]]\nname = "chat"\nupstreams = ["engine"]\nupstream_model = "smol"\n'


def examples(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)


def test_every_python_example_gets_an_answer(tmp_path):
    with (
        LlamaCpp(tmp_path / "engine", "--temp", "0") as engine,
        Gateway.configured(upstreams_config(engine=engine) + MODEL, tmp_path / "tacho") as gateway,
    ):
        root = gateway.base_url.removesuffix("/v1")
        script = examples("sh")[0].replace("http://127.0.0.1:4100", root) + '"$0" -c "$1"'

        for example in examples("python"):
            printed = run(["bash", "-ec", script, sys.executable, example], {"KEY": gateway.key})
            assert "Paris" in printed

        routes = [receipt["route"] for receipt in gateway.receipts()]
        assert routes == ["/v1/responses", "/v1/messages", "/v1/responses"]
