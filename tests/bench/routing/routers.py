"""The contenders."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import httpx2

from harness.calls import Client
from harness.gateway import CONFIG, Gateway
from harness.process import Process, answers, free_port
from routing.engines import MODEL


class Tacho(Gateway):
    def __init__(self, folder: Path, urls: Sequence[str], settings: str = "") -> None:
        folder.mkdir()
        config = folder / CONFIG
        config.write_text(settings)
        upstreams = [word for url in urls for word in ("--upstream", url)]
        super().__init__(folder, MODEL, "--config", config, *upstreams)

    def decisions(self) -> Counter[str]:
        return Counter(tried["reason"] for each in self.receipts() for tried in each["attempts"])


class VllmRouter(Process):
    def __init__(self, folder: Path, urls: Sequence[str], flags: Sequence[str] = ()) -> None:
        port, metrics_port = free_port(), free_port()
        command = [
            *("vllm-router", "--policy", "cache_aware", "--worker-urls", *urls),
            *("--host", "127.0.0.1", "--port", str(port)),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)),
            *("--worker-startup-check-interval", "1", *flags),
        ]
        super().__init__(command, folder, {"HF_HUB_OFFLINE": "1"})
        self.wait_for("the router answer", lambda: answers(f"http://127.0.0.1:{port}/health"))
        self.client = Client(f"http://127.0.0.1:{port}/v1", "unused", MODEL)
        self._metrics_url = f"http://127.0.0.1:{metrics_port}/metrics"

    def decisions(self) -> Counter[str]:
        series = r'prefix_routing_decisions_total\{.*outcome="(\w+)".*\} (\d+)'
        metrics = httpx2.get(self._metrics_url).text
        counts = Counter({outcome: int(n) for outcome, n in re.findall(series, metrics)})
        if not counts or counts["missing_tokens"]:
            raise RuntimeError(f"vllm-router did not route by prefix, so this is unfair: {counts}")
        return counts


StartRouter = Callable[[Path, Sequence[str]], Tacho | VllmRouter]
ROUTERS: dict[str, StartRouter] = {
    "Tacho": Tacho,
    "Round robin": partial(Tacho, settings='routing.policy = "weighted"'),
    "vllm-router": VllmRouter,
    # Above the system prompt's share of any first turn, and below the known share of a later one.
    "vllm-router, tuned": partial(VllmRouter, flags=["--cache-threshold", "0.7"]),
}
