"""What Compose makes of its file, and the files that it mounts, run with no containers."""

import contextlib
import http.server
import json
import re
import shutil
import signal
import threading
import tomllib
from pathlib import Path

import httpx2
import pytest
import yaml

from harness.calls import Client
from harness.deploy import DEPLOY, SECRETS, TINY_MODEL, check, refusal, replaced, seconds
from harness.engines import TACHO, Builtin
from harness.gateway import banner_field, get
from harness.process import PATIENCE_S, Process, answers, free_port, run
from harness.requests import exactly
from harness.stores import Postgres, Valkey

pytestmark = pytest.mark.full(part="packaging")

COMPOSE = DEPLOY / "compose"
REPLICAS = ["tacho-1", "tacho-2", "tacho-3"]
VARIABLES = {**SECRETS, "GRAFANA_ADMIN_PASSWORD": "the-grafana-password"}
# Run by root, nginx would want a group `nobody`, which Debian lacks. For others, it ignores `user`.
NGINX = ["nginx", "-e", "stderr", "-g", "daemon off; user root;"]
CONFIG = (COMPOSE / "tacho" / "tacho.toml").read_text()


def compose_config(variables):
    """With none of the user's own variables."""
    program = shutil.which("docker-compose")
    flags = ["--file", COMPOSE / "compose.yaml", "--env-file", COMPOSE / ".env.example"]
    environment = [f"{name}={value}" for name, value in variables.items()]
    return ["env", "-i", *environment, program, *flags, "config", "--format", "json"]


@pytest.fixture(scope="module")
def services():
    return json.loads(run(compose_config(VARIABLES)))["services"]


def mounts(service, kind):
    return {it["target"]: it["source"] for it in service.get("volumes", []) if it["type"] == kind}


class Balancer(Process):
    """nginx with Compose's file. A replica that has no URL is a port on which nothing listens."""

    def __init__(self, folder, urls):
        ports = {4100: free_port(), 4101: free_port()}
        changes = {"/tmp/": f"{folder}/", "resolver 127.0.0.11": "# ", " resolve ": " "}
        for inner, outer in ports.items():
            changes[f"listen {inner}"] = f"listen 127.0.0.1:{outer}"
            for address in (f"{name}:{inner}" for name in REPLICAS):
                url = urls.get(address, f"http://127.0.0.1:{free_port()}")
                changes[address] = url.split("/")[2]
        folder.mkdir()
        (folder / "nginx.conf").write_text(replaced((COMPOSE / "nginx.conf").read_text(), changes))
        command = [*NGINX, "-c", folder / "nginx.conf"]
        super().__init__(command, folder, {})
        self.url, self.admin_url = (f"http://127.0.0.1:{port}" for port in ports.values())
        self.wait_for("nginx answer", lambda: answers(f"{self.url}/healthz"))


@pytest.mark.parametrize("missing", VARIABLES)
def test_no_secret_has_a_default(missing):
    others = {name: value for name, value in VARIABLES.items() if name != missing}

    assert f"{missing} is missing a value" in refusal(compose_config(others))
    assert f"\n{missing}=\n" in (COMPOSE / ".env.example").read_text()


def test_ports_are_on_loopback_and_images_are_pinned(services):
    published = [
        (name, it) for name, service in services.items() for it in service.get("ports", [])
    ]

    assert {port["host_ip"] for _, port in published} == {"127.0.0.1"}
    assert {name for name, _ in published} == {"balancer", "prometheus", "grafana"}
    for service in services.values():
        assert service.get("pull_policy") == "never" or re.search(r":v?\d+\.\d", service["image"])


def test_each_replica_has_its_own_volume_and_time_to_drain(services):
    drain = seconds(tomllib.loads(CONFIG)["timeouts"]["drain"])

    assert [mounts(services[it], "volume")["/var/lib/tacho"] for it in REPLICAS] == REPLICAS
    for name in [*REPLICAS, "balancer"]:
        assert seconds(services[name]["stop_grace_period"]) >= drain + 30


def test_tacho_accepts_the_configuration(services):
    assert "is valid" in check(COMPOSE / "tacho" / "tacho.toml", services["tacho-1"]["environment"])


def test_every_mounted_file_is_there(services):
    sources = [Path(it) for service in services.values() for it in mounts(service, "bind").values()]

    # Docker would make an empty folder in its place.
    assert sources
    assert [it for it in sources if not it.exists()] == []


def test_prometheus_scrapes_every_replica_and_has_the_rules(services, tmp_path):
    for target, source in mounts(services["prometheus"], "bind").items():
        shutil.copy(source, tmp_path / Path(target).relative_to("/etc/prometheus"))
    (secret,) = services["prometheus"]["secrets"]
    (tmp_path / secret["source"]).touch()
    file = tmp_path / "prometheus.yml"
    file.write_text(replaced(file.read_text(), {"/run/secrets": str(tmp_path)}))

    assert "1 rule files found" in run(["promtool", "check", "config", file])
    (job,) = yaml.safe_load(file.read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"{name}:4101" for name in REPLICAS]}]


def test_nginx_accepts_the_replicas_by_name(tmp_path):
    # This opens the ports, but looks no name up.
    changes = {f"listen {port}": f"listen 127.0.0.1:{free_port()}" for port in (4100, 4101)}
    file = tmp_path / "nginx.conf"
    text = (COMPOSE / "nginx.conf").read_text()
    file.write_text(replaced(text, {"/tmp/": f"{tmp_path}/", **changes}))

    assert "server tacho-1:4100 resolve" in run([*NGINX, "-T", "-c", file])


def test_the_balancer_finds_a_live_replica_and_holds_nothing_back(tmp_path):
    was_heard = threading.Event()

    class Replica(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            self.do_GET()
            self.wfile.write(f"data: {len(body)} {self.headers['session_id']}\n".encode())
            self.wfile.write(f"data: heard {was_heard.wait(10)}\n".encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Replica) as replica:
        threading.Thread(target=replica.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{replica.server_port}"
        request = {"content": b" " * 5_000_000, "headers": {"session_id": "s"}}
        try:
            # The admin port has the same settings, and tries the replicas in a known order.
            with (
                Balancer(tmp_path / "nginx", {"tacho-3:4100": url, "tacho-3:4101": url}) as it,
                httpx2.stream("POST", it.admin_url, **request, timeout=PATIENCE_S) as reply,
            ):
                lines = reply.iter_lines()
                first = next(lines)
                was_heard.set()

                assert [first, *lines] == ["data: 5000000 s", "data: heard True"]
        finally:
            replica.shutdown()


def test_the_cluster_serves_through_the_balancer_while_replicas_stop(services, tmp_path):
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        valkey = start(Valkey(tmp_path / "valkey"))
        valkey.call("config", "set", "requirepass", SECRETS["TACHO_VALKEY_PASSWORD"])
        places = {
            "postgres://tacho@postgres:5432/tacho": start(Postgres(tmp_path / "postgres")).url,
            "redis://valkey:6379": valkey.url,
            "http://engine:4102": start(Builtin(tmp_path / "engine", TINY_MODEL)).url,
            'otlp_endpoint = "http://collector:4318"': "",
        }
        (tmp_path / "tacho.toml").write_text(replaced(CONFIG, places))
        command = [TACHO, "serve", "--config", tmp_path / "tacho.toml"]
        command += ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]
        replicas = {
            name: start(Process(command, tmp_path / name, services[name]["environment"]))
            for name in REPLICAS
        }
        urls = {
            f"{name}:{port}": banner_field(replica, label)
            for name, replica in replicas.items()
            for port, label in [(4100, "Base URL"), (4101, "Admin API")]
        }
        balancer = start(Balancer(tmp_path / "nginx", urls))
        flags = ["--json", "--admin-url", balancer.admin_url]
        run([TACHO, "tenants", "create", "acme", *flags], SECRETS)
        made = json.loads(run([TACHO, "keys", "create", "--tenant", "acme", *flags], SECRETS))
        client = Client(f"{balancer.url}/v1", made["key"], "chat")

        served = set()
        for name in REPLICAS:
            served |= {client.generate(**exactly(4), stream=True).request_id for _ in range(6)}
            if name != REPLICAS[-1]:
                replicas[name].send(signal.SIGTERM)
                assert replicas[name].wait_for_exit() == 0

        def are_all_recorded():
            page = get(f"{balancer.admin_url}/admin/v1/requests", SECRETS["TACHO_ADMIN_READ_TOKEN"])
            return {receipt["id"] for receipt in page["data"]} == served

        assert balancer.wait_for("every receipt", are_all_recorded)
        for replica in replicas.values():
            assert any(request_id in replica.output() for request_id in served)
