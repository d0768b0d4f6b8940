"""The alert rules and Grafana's dashboard ask only for what a real gateway has."""

import contextlib
import json
import re

import httpx2
import openai
import pytest
import yaml

from harness.calls import Client
from harness.deploy import DEPLOY, ROOT, TINY_MODEL, replaced
from harness.engines import Builtin
from harness.gateway import Gateway
from harness.observers import Prometheus
from harness.process import PATIENCE_S, run
from harness.requests import ask, exactly
from harness.stores import Postgres, Valkey

pytestmark = pytest.mark.full(part="packaging")

ALERTS = DEPLOY / "prometheus" / "alerts.yml"
ALERT_TESTS = DEPLOY / "prometheus" / "alerts.test.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "grafana" / "tacho.json").read_text())
QUERIES = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
MENUS = [it for it in DASHBOARD["templating"]["list"] if it["type"] == "query"]

# Each expression, with the labels that are read from its result.
USES = [
    *((it["expr"], re.findall(r"\$labels\.(\w+)", it["annotations"]["summary"])) for it in RULES),
    *((it["expr"], re.findall(r"{{(\w+)}}", it.get("legendFormat", ""))) for it in QUERIES),
    *((it["query"], re.findall(r", (\w+)\)$", it["query"])) for it in MENUS),
]
SELECTOR = re.compile(r"\b(tacho_\w+|up\b)(?:\{(.*?)\})?", re.DOTALL)
MATCHER = re.compile(r'(\w+)(?:=~|!~|!=|=)"(.*?)"')
FROM_PROMETHEUS = {"job", "instance", "namespace"}
CLUSTER_ONLY = re.compile(r"tacho_(cluster_|outbox_|local_admissions_|budget_reloads_)")

CONFIG = """
[warnings]
webhook_url = "{engine}/no-such-hook"
webhook_secret_env = "SECRET"
[[upstreams]]
name = "tiny"
url = "{engine}"
[[models]]
name = "chat"
upstreams = ["tiny"]
price = {{ input = 1, output = 4 }}
slo = {{ ttft_ms = 2000 }}
"""


def scrape(gateway):
    headers = {"authorization": f"Bearer {gateway.admin_token}"}
    return httpx2.get(f"{gateway.admin_url}/metrics", headers=headers).raise_for_status().text


@pytest.fixture(scope="module", params=["alone", "in_a_cluster"])
def is_cluster(request):
    return request.param == "in_a_cluster"


@pytest.fixture(scope="module")
def gateway(is_cluster, tmp_path_factory):
    """One to which something of each kind has happened, since a series appears at its first use."""
    folder = tmp_path_factory.mktemp("monitored")
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        config = CONFIG.format(engine=start(Builtin(folder / "engine", TINY_MODEL)).url)
        if is_cluster:
            config += f'[cluster]\npostgres_url = "{start(Postgres(folder / "postgres")).url}"\n'
            config += f'valkey_url = "{start(Valkey(folder / "valkey")).url}"\n'
        file = folder / "tacho.toml"
        file.write_text(config)
        gateway = start(Gateway(folder / "gateway", "chat", "--config", file, SECRET="secret"))

        budget = {"tokens": 1000, "per": "total", "warn_at": 0.01, "enforce": False}
        gateway.limit({"budgets": [budget]})
        for _ in range(2):
            gateway.client.generate(**exactly(20))
        with pytest.raises(openai.BadRequestError):
            gateway.client.generate(**ask("word " * 2000), max_tokens=1)
        with pytest.raises(openai.AuthenticationError):
            Client(gateway.base_url, "wrong", "chat").generate(**exactly(1))
        gateway.reload().raise_for_status()
        gateway.wait_for("the webhook", lambda: "\ntacho_webhook_calls_total{" in scrape(gateway))
        yield gateway


def test_the_rules_are_valid_and_each_fires_when_it_should():
    assert f"{len(RULES)} rules found" in run(["promtool", "check", "rules", ALERTS])
    assert "SUCCESS" in run(["promtool", "test", "rules", ALERT_TESTS])
    tested = set(re.findall(r'alertname="(\w+)"', ALERT_TESTS.read_text()))
    assert tested == {rule["alert"] for rule in RULES}


def test_every_metric_and_label_exists(gateway, is_cluster):
    real = {"up": FROM_PROMETHEUS}
    for name, labels in SELECTOR.findall(re.sub(r"#.*", "", scrape(gateway))):
        real[name] = FROM_PROMETHEUS | {label for label, _ in MATCHER.findall(labels)}

    for expression, shown in USES:
        if CLUSTER_ONLY.search(expression) and not is_cluster:
            continue
        groups = [set(it.split(", ")) for it in re.findall(r"\bby \((.*?)\)", expression)]
        selectors = SELECTOR.findall(expression)
        assert selectors, expression
        for name, matchers in selectors:
            assert name in real, expression
            matched = {label for label, _ in MATCHER.findall(matchers)}
            assert matched.union(shown, *groups) <= real[name], expression
        assert all(group.issuperset(shown) for group in groups), expression


def test_every_label_value_is_in_the_manual():
    """A running gateway shows only the values that it has had a use for."""
    pages = [page for page in (ROOT / "docs").glob("*.md") if page.name != "deploy.md"]
    words = set(re.findall(r'[`"](\w+)(?=[`"])', "".join(page.read_text() for page in pages)))
    values = {
        value
        for expression, _ in USES
        for label, pattern in MATCHER.findall(expression)
        for value in pattern.split("|")
        if label not in FROM_PROMETHEUS and not value.startswith("$")
    }

    assert "overloaded" in values
    assert values - words == set()


def test_prometheus_has_an_answer_for_every_panel(gateway, is_cluster, tmp_path):
    variables = {f"${it['name']}": it["allValue"] for it in MENUS}
    variables |= {"$__rate_interval": "1m", "$__range": "3h"}
    expressions = replaced("\n".join(it["expr"] for it in QUERIES), variables).splitlines()

    with Prometheus(tmp_path / "prometheus", gateway) as prometheus:

        def answer(expression):
            asked = {"query": expression}
            reply = httpx2.get(f"{prometheus.url}/api/v1/query", params=asked, timeout=PATIENCE_S)
            return reply.raise_for_status().json()["data"]["result"]

        prometheus.wait_for("two scrapes", lambda: answer("sum_over_time(up[1m]) >= 2"))
        unanswered = [it for it in expressions if not answer(it)]

    assert unanswered == [it for it in expressions if CLUSTER_ONLY.search(it) and not is_cluster]
