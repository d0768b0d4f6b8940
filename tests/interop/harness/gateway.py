"""The `tacho` binary under test."""

import re
from pathlib import Path

import httpx2

from harness.calls import Client, Json
from harness.engines import HUB_VARIABLES, TACHO, Engine
from harness.process import Process

CONFIG = "tacho.toml"


class Gateway(Process):
    """`tacho serve`, reached with nothing but what its banner prints."""

    def __init__(self, folder: Path, model: str, *flags: str | Path, **env: str) -> None:
        addresses = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]
        data = folder / "data"
        self._command = [TACHO, "serve", *flags, *addresses, "--data-dir", data]
        super().__init__(self._command, folder, env)
        self.config_file = folder / CONFIG
        self.data_dir = data
        self.base_url = banner_field(self, "Base URL")
        self.key = banner_field(self, "API key")
        self.admin_url = banner_field(self, "Admin API")
        self.admin_token = (data / "admin-token").read_text().strip()
        self.client = Client(self.base_url, self.key, model)

    @classmethod
    def before(cls, engine: Engine, folder: Path) -> "Gateway":
        return cls(folder, engine.model, "--upstream", engine.url)

    @classmethod
    def configured(cls, config: str, folder: Path, model: str = "smol") -> "Gateway":
        folder.mkdir(parents=True)
        (folder / CONFIG).write_text(config)
        return cls(folder, model, "--config", folder / CONFIG)

    @classmethod
    def with_builtin(cls, model: str, folder: Path) -> "Gateway":
        return cls(folder, model, "--model", model, **HUB_VARIABLES)

    def successor(self, folder: Path) -> Process:
        """Starts the process that takes over this one's sockets, and so answers its methods."""
        return Process([*self._command, "--upgrade"], folder, {})

    def reload(self) -> httpx2.Response:
        headers = {"authorization": f"Bearer {self.admin_token}"}
        return httpx2.post(f"{self.admin_url}/admin/v1/reload", headers=headers)

    def admin(self, path: str, method: str = "GET") -> Json:
        headers = {"authorization": f"Bearer {self.admin_token}"}
        response = httpx2.request(method, f"{self.admin_url}/admin/v1/{path}", headers=headers)
        body: Json = response.raise_for_status().json()
        return body

    def upstreams(self) -> dict[str, Json]:
        page = get(f"{self.admin_url}/admin/v1/upstreams", self.admin_token)
        return {upstream["name"]: upstream for upstream in page["data"]}

    def receipt(self, request_id: str) -> Json:
        """Asks once: a receipt must be there by the time the client has the end of its reply."""
        return get(f"{self.base_url}/receipts/{request_id}", self.key)

    def receipts(self) -> list[Json]:
        """The latest receipts, newest first."""
        page = get(f"{self.admin_url}/admin/v1/requests?limit=1000", self.admin_token)
        receipts: list[Json] = page["data"]
        return receipts

    def refusals(self) -> list[Json]:
        page = get(f"{self.admin_url}/admin/v1/refusals", self.admin_token)
        refusals: list[Json] = page["data"]
        return refusals

    def limit(self, limits: Json) -> None:
        """Sets the limits of the tenant that the printed key belongs to."""
        httpx2.patch(
            f"{self.admin_url}/admin/v1/tenants/default",
            headers={"authorization": f"Bearer {self.admin_token}"},
            json={"limits": limits},
        ).raise_for_status()

    def wait_for_only_receipt(self) -> Json:
        """For a request that its client left, which settles a moment later."""
        (receipt,) = self.wait_for("a receipt", self.receipts)
        return receipt


def upstreams_config(**engines: Engine) -> str:
    tables = (f'[[upstreams]]\nname = "{name}"\nurl = "{it.url}"\n' for name, it in engines.items())
    return "".join(tables)


def banner_field(process: Process, label: str) -> str:
    return process.wait_for(label, lambda: re.search(rf"{label} +(\S+)\s", process.output()))[1]


def get(url: str, token: str) -> Json:
    response = httpx2.get(url, headers={"authorization": f"Bearer {token}"})
    body: Json = response.raise_for_status().json()
    return body
