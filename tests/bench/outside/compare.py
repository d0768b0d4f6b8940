"""Prints how far AIPerf's figures for each request are from those of its receipt."""

import json
import signal
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from huggingface_hub import snapshot_download

from harness.calls import Json
from harness.engines import BUILTIN_MODEL, LlamaCpp
from harness.gateway import Gateway
from harness.process import run

REQUESTS = 100

FIGURES: list[tuple[str, str, Callable[[Json], float]]] = [
    ("TTFT, ms", "time_to_first_token", lambda it: it["latency"]["ttft_ms"]),
    ("Mean ITL, ms", "inter_token_latency", lambda it: it["latency"]["itl_ms"]["mean"]),
    ("Input tokens", "input_sequence_length", lambda it: it["tokens"]["input"]),
    ("Output tokens", "output_sequence_length", lambda it: it["tokens"]["output"]),
]


def main() -> None:
    # The servers have their own process groups, so only unwinding ends them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        TemporaryDirectory() as folder,
        LlamaCpp(Path(folder, "engine")) as engine,
        Gateway.before(engine, Path(folder, "gateway")) as gateway,
    ):
        records = profile(gateway, Path(folder))
        receipts = {receipt["session"]: receipt for receipt in gateway.receipts()}
    if not len(records) == len(receipts) == REQUESTS:
        raise RuntimeError(f"{len(records)} records and {len(receipts)} receipts")

    print("| | AIPerf, median | Tacho, median | Difference, median | Worst |")
    print("|---|--:|--:|--:|--:|")
    for label, metric, of_receipt in FIGURES:
        theirs = [record["metrics"][metric]["value"] for record in records]
        ours = [of_receipt(receipts[record["metadata"]["x_correlation_id"]]) for record in records]
        apart = [abs(one - other) for one, other in zip(theirs, ours, strict=True)]
        cells = (median(theirs), median(ours), median(apart), max(apart))
        print(f"| {label} |", " | ".join(f"{cell:.2f}" for cell in cells), "|")


def profile(gateway: Gateway, folder: Path) -> list[Json]:
    tokeniser = snapshot_download(BUILTIN_MODEL, allow_patterns=["*token*.json", "config.json"])
    command: list[str | Path] = [
        *("aiperf", "profile", "--model", "smol", "--tokenizer", tokeniser),
        *("--url", gateway.base_url.removesuffix("/v1"), "--api-key", gateway.key),
        *("--endpoint-type", "chat", "--streaming", "--use-server-token-count"),
        *("--isl", "48", "--osl", "32", "--extra-inputs", "ignore_eos:true", "--random-seed", "1"),
        *("--request-count", str(REQUESTS), "--concurrency", "1"),
        *("--session-header", "x-tacho-session", "--ui", "none"),
        *("--artifact-dir", folder / "aiperf", "--export-level", "records"),
        # Left alone, it looks for GPU exporters on two fixed ports.
        *("--no-gpu-telemetry", "--no-server-metrics", "--zmq-ipc-path", folder / "sockets"),
    ]
    run(command, {"HF_HUB_DISABLE_TELEMETRY": "1"}, folder, patience_s=900)
    lines = (folder / "aiperf" / "profile_export.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


if __name__ == "__main__":
    main()
