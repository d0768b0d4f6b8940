"""Codex and Claude Code keep their own default model names, which a pattern catches."""

import pytest

from harness.gateway import Gateway
from harness.tool_caller import Step, ToolCaller
from test_agents import CODEX_CONFIG, CODEX_STEPS, NOTE, assert_finished, run_agent


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "home" / ".codex").mkdir(parents=True)
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "note.txt").write_text(NOTE)
    return tmp_path


def gateway_before(caller, pattern, folder):
    config = f"""
        [[upstreams]]
        name = "model"
        url = "{caller.url}"
        kind = "gemini"
        [[models]]
        name = "{pattern}"
        upstreams = ["model"]
        upstream_model = "coder"
        """
    return Gateway.configured(config, folder / "gateway")


def test_codex(workspace):
    with (
        ToolCaller(CODEX_STEPS["gpt-6.2-sol"]) as caller,
        gateway_before(caller, "gpt-*", workspace) as gateway,
    ):
        config = CODEX_CONFIG.format(url=gateway.base_url)
        (workspace / "home" / ".codex" / "config.toml").write_text(config)
        command = ["codex", "exec", "--skip-git-repo-check", "Read the note."]
        done = run_agent(command, workspace, {"TACHO_KEY": gateway.key})
        assert_finished(done, caller, gateway)
        assert {it["model"] for it in gateway.receipts()} == {"gpt-*"}


def test_claude_code(workspace):
    step = Step("Read", {"file_path": str(workspace / "work" / "note.txt")})
    with ToolCaller([step]) as caller, gateway_before(caller, "claude-*", workspace) as gateway:
        variables = {
            "ANTHROPIC_BASE_URL": gateway.base_url.removesuffix("/v1"),
            "ANTHROPIC_AUTH_TOKEN": gateway.key,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        done = run_agent(["claude", "-p", "Read the note."], workspace, variables)
        assert_finished(done, caller, gateway)
        assert {it["model"] for it in gateway.receipts()} == {"claude-*"}
