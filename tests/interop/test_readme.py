"""The README's example runs as printed."""

import re
import sys
from pathlib import Path

from harness.process import run

README = Path(__file__).parents[2] / "README.md"


def test_python_example_leaves_two_receipts(llama_gateway):
    example = re.search(r"^```python\n(.*?)^```", README.read_text(), re.DOTALL | re.MULTILINE)
    assert example, "README.md has no Python example"
    env = {"OPENAI_BASE_URL": llama_gateway.base_url, "OPENAI_API_KEY": llama_gateway.key}

    assert run([sys.executable, "-c", example[1]], env).strip()

    calls = [(receipt["stream"], receipt["outcome"]) for receipt in llama_gateway.receipts()]
    assert sorted(calls) == [(False, "ok"), (True, "ok")]
