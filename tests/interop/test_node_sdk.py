"""Runs each node:test file in node/ against each engine."""

from pathlib import Path

import pytest

from harness.process import run

FILES = sorted((Path(__file__).parent / "node").glob("*.test.js"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_node_sdk(engine, gateway, file):
    env = {
        "OPENAI_BASE_URL": gateway.base_url,
        "OPENAI_API_KEY": gateway.key,
        "ENGINE_URL": engine.url,
        "ENGINE_KIND": engine.kind,
        "ENGINE_MODEL": engine.model,
    }
    report = run(["node", "--test", "--test-reporter=tap", file], env)
    assert "# fail 0\n# cancelled 0\n# skipped 0\n" in report
