"""Codex and Claude Code finish a tool loop.

Their calls home are off. Otherwise only a URL, a key and a model are set.
"""

import os
import socket
import subprocess

import pytest

from harness.gateway import Gateway
from harness.process import PATIENCE_S
from harness.tool_caller import LAST_WORDS, Step, ToolCaller

NOTE = "The password is swordfish."

UPSTREAMS = {
    "chat": 'kind = "gemini"',
    "messages": 'kind = "anthropic"',
    "responses": 'kind = "openai"\nprotocols = ["responses"]',
}

CODEX_CONFIG = """
model_provider = "tacho"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.tacho]
name = "Tacho"
base_url = "{url}"
env_key = "TACHO_KEY"
"""

READ_NOTE = Step("exec_command", {"cmd": "cat note.txt"})

# Codex chooses its tools by the model's name.
CODEX_STEPS = {
    # Functions, namespaces and a hosted search.
    "chat": [Step("get_goal", {}), READ_NOTE],
    # A search for tools, which Codex runs itself, and then a tool that it found.
    "gpt-5.5": [Step("tool_search", {"query": "goal"}), Step("get_goal", {}), READ_NOTE],
    # Tools inside the input, among them a custom one in a namespace.
    "gpt-6.2-sol": [
        Step("exec", {"input": 'text(await tools.exec_command({cmd: "cat note.txt"}))'})
    ],
}


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "note.txt").write_text(NOTE)
    return tmp_path


def gateway_before(caller, upstream, model, folder):
    config = f"""
        [[upstreams]]
        name = "model"
        url = "{caller.url}"
        {UPSTREAMS[upstream]}
        [[models]]
        name = "{model}"
        upstreams = ["model"]"""
    return Gateway.configured(config, folder / "gateway")


def run_agent(command, workspace, variables):
    """Any call to another host would go to a proxy here, which must stay unused."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), address),
            **{"NO_PROXY": "127.0.0.1", "PATH": os.environ["PATH"], "HOME": workspace / "home"},
            **variables,
        }
        done = subprocess.run(
            command,
            env=env,
            cwd=workspace / "work",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            check=False,
        )
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    return done


def assert_finished(done, caller, gateway):
    assert caller.refusals == []
    assert gateway.refusals() == []
    assert (done.returncode, done.stdout.strip()) == (0, LAST_WORDS), done.stderr
    assert len(caller.results) == len(caller.steps)
    assert NOTE in caller.results[-1]
    receipts = gateway.receipts()
    assert len(receipts) > len(caller.steps)
    for receipt in receipts:
        tokens = receipt["tokens"]
        assert (receipt["outcome"], tokens["input"], tokens["output"]) == ("ok", 20_000, 9)


@pytest.mark.parametrize("upstream", ["chat", "messages"])
@pytest.mark.parametrize("model", CODEX_STEPS)
def test_codex(workspace, upstream, model):
    with (
        ToolCaller(CODEX_STEPS[model]) as caller,
        gateway_before(caller, upstream, model, workspace) as gateway,
    ):
        (workspace / "home" / ".codex").mkdir()
        config = CODEX_CONFIG.format(url=gateway.base_url)
        (workspace / "home" / ".codex" / "config.toml").write_text(config)
        command = ["codex", "exec", "--skip-git-repo-check", "--model", model, "Read the note."]
        done = run_agent(command, workspace, {"TACHO_KEY": gateway.key})
        assert_finished(done, caller, gateway)


@pytest.mark.parametrize("upstream", UPSTREAMS)
def test_claude_code(workspace, upstream):
    steps = [
        Step("Bash", {"command": "ls"}),
        Step("Read", {"file_path": str(workspace / "work" / "note.txt")}),
    ]
    with (
        ToolCaller(steps) as caller,
        gateway_before(caller, upstream, "chat", workspace) as gateway,
    ):
        variables = {
            "ANTHROPIC_BASE_URL": gateway.base_url.removesuffix("/v1"),
            "ANTHROPIC_AUTH_TOKEN": gateway.key,
            "ANTHROPIC_MODEL": "chat",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        done = run_agent(["claude", "-p", "Read the note."], workspace, variables)
        assert_finished(done, caller, gateway)
        assert "note.txt" in caller.results[0]
