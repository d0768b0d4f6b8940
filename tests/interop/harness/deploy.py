"""The files in deploy/, and what their tests share."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.engines import TACHO
from harness.process import PATIENCE_S, run

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"
# Random weights, but a real engine's counts and timings.
TINY_MODEL = ROOT / "tests" / "checkpoints" / "llama3"
SECRETS = {
    name: f"the-{name.lower()}"
    for name in (
        "TACHO_ADMIN_TOKEN",
        "TACHO_ADMIN_READ_TOKEN",
        "TACHO_POSTGRES_PASSWORD",
        "TACHO_VALKEY_PASSWORD",
    )
}


def check(config: Path, env: Mapping[str, str]) -> str:
    """What `tacho check` says of a file that it must accept."""
    return run([TACHO, "check", "--config", config], env)


def refusal(command: Sequence[str | Path]) -> str:
    """The standard error of a command that must fail."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    if done.returncode == 0:
        raise AssertionError(f"{command} succeeded")
    return done.stderr


def replaced(text: str, changes: Mapping[str, str]) -> str:
    """Fits a file to a test. What is to be replaced must be there."""
    for old, new in changes.items():
        if old not in text:
            raise AssertionError(f"{old!r} is not in\n{text}")
        text = text.replace(old, new)
    return text


def seconds(duration: str) -> int:
    """Of one such as `10m`, `600s`, `15min` or `11m0s`."""
    minutes, _, rest = duration.replace("min", "m").rpartition("m")
    return int(minutes or 0) * 60 + int(rest.removesuffix("s") or 0)
