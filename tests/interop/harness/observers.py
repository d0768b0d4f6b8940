"""Real readers of telemetry: Phoenix, Prometheus, and a collector of OTLP metrics."""

import json
import os
from pathlib import Path

import httpx2

from harness.calls import Json
from harness.gateway import Gateway
from harness.process import PATIENCE_S, Process, answers, free_port

PYTHON = Path(os.environ["TACHO_INTEROP_CACHE"]) / "observers" / "bin" / "python"
SCRIPTS = Path(__file__).parent.parent / "observers"


class Phoenix(Process):
    def __init__(self, folder: Path) -> None:
        port = grpc_port = free_port()
        while grpc_port == port:
            grpc_port = free_port()
        env = {
            "PHOENIX_HOST": "127.0.0.1",
            "PHOENIX_PORT": str(port),
            "PHOENIX_GRPC_PORT": str(grpc_port),
            "PHOENIX_WORKING_DIR": str(folder),
            "PHOENIX_TELEMETRY_ENABLED": "false",
            "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
            "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
            "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
            "PHOENIX_AGENTS_DISABLE_BASH": "true",
            "PHOENIX_ENABLE_MCP_SERVER": "false",
        }
        super().__init__([PYTHON, SCRIPTS / "phoenix_on_loopback.py", "serve"], folder, env)
        self.url = f"http://127.0.0.1:{port}"
        self.endpoints = {"http/protobuf": self.url, "grpc": f"http://127.0.0.1:{grpc_port}"}
        self.wait_for("Phoenix answer", lambda: answers(f"{self.url}/healthz"))

    def trace(self, trace_id: str, spans: int) -> list[Json]:
        """Waits until the trace has so many spans."""

        def look() -> list[Json]:
            page = httpx2.get(f"{self.url}/v1/projects/default/spans", timeout=PATIENCE_S)
            every = page.raise_for_status().json()["data"]
            found = [span for span in every if span["context"]["trace_id"] == trace_id]
            return found if len(found) >= spans else []

        return self.wait_for(f"{spans} spans of {trace_id}", look)


class Collector(Process):
    def __init__(self, folder: Path, protocol: str, *tls_files: Path) -> None:
        super().__init__([PYTHON, SCRIPTS / "collector.py", protocol, *tls_files], folder, {})
        port = self.wait_for("its port", self._lines)[0]["port"]
        self.url = f"{'https' if tls_files else 'http'}://127.0.0.1:{port}"

    def exports(self) -> list[Json]:
        """The `headers` and the `message` of each, oldest first."""
        return self._lines()[1:]

    def _lines(self) -> list[Json]:
        *whole, _unfinished = self.output().split("\n")
        return [json.loads(line) for line in whole if line.startswith("{")]


class Prometheus(Process):
    def __init__(self, folder: Path, gateway: Gateway) -> None:
        job = {
            "job_name": "tacho",
            "scrape_interval": "1s",
            "authorization": {"credentials_file": str(gateway.data_dir / "admin-read-token")},
            "static_configs": [{"targets": [gateway.admin_url.removeprefix("http://")]}],
        }
        folder.mkdir()
        # JSON is YAML.
        (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        address = f"127.0.0.1:{free_port()}"
        command = [
            "prometheus",
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={address}",
        ]
        super().__init__(command, folder, {})
        self.url = f"http://{address}"
        self.wait_for("Prometheus answer", lambda: answers(f"{self.url}/-/ready"))

    def query(self, expression: str, by: str) -> dict[str, float]:
        """Its value for each value of one label."""
        asked = {"query": expression}
        reply = httpx2.get(f"{self.url}/api/v1/query", params=asked, timeout=PATIENCE_S)
        series = reply.raise_for_status().json()["data"]["result"]
        return {it["metric"][by]: float(it["value"][1]) for it in series}
