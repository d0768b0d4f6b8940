"""promtool finds no fault in /metrics, and Prometheus reads the receipts' totals from it."""

import subprocess

import httpx2
import openai
import pytest

from harness.calls import Client
from harness.engines import CONTEXT_TOKENS
from harness.gateway import Gateway, upstreams_config
from harness.observers import Prometheus
from harness.process import PATIENCE_S
from harness.requests import STREAM_WITH_USAGE, ask, exactly

AWKWARD_TENANT = 'a"} 1 # {b="\\n\\", é 租户\\'
PRICED = '[[models]]\nname = "smol"\nupstreams = ["llama"]\nprice = { input = 1, output = 4 }\n'


@pytest.fixture(scope="module")
def gateway(llama, tmp_path_factory):
    """One that has served two tenants, warned one, and seen an error, a refusal and a reload."""
    folder = tmp_path_factory.mktemp("scraped") / "gateway"
    with Gateway.configured(upstreams_config(llama=llama) + PRICED, folder) as gateway:

        def create(route, **body):
            headers = {"authorization": f"Bearer {gateway.admin_token}"}
            reply = httpx2.post(f"{gateway.admin_url}/admin/v1/{route}", headers=headers, json=body)
            return reply.raise_for_status().json()

        budget = {"tokens": 1000, "per": "day", "warn_at": 0.01}
        create("tenants", name=AWKWARD_TENANT, limits={"budgets": [budget]})
        awkward = Client(gateway.base_url, create("keys", tenant=AWKWARD_TENANT)["key"], "smol")
        awkward.generate(**exactly(5))
        awkward.generate(**exactly(6), **STREAM_WITH_USAGE)
        gateway.client.generate(**exactly(7))
        with pytest.raises(openai.APIStatusError):
            gateway.client.generate(**ask("word " * 2 * CONTEXT_TOKENS), max_tokens=1)
        with pytest.raises(openai.AuthenticationError):
            Client(gateway.base_url, "wrong", "smol").generate(**exactly(1))
        gateway.reload().raise_for_status()
        yield gateway


def test_promtool_finds_no_fault(gateway):
    headers = {"authorization": f"Bearer {gateway.admin_token}"}
    text = httpx2.get(f"{gateway.admin_url}/metrics", headers=headers).raise_for_status().content

    command = ["promtool", "check", "metrics"]
    done = subprocess.run(command, input=text, capture_output=True, timeout=PATIENCE_S, check=False)

    assert b"tacho_tokens_total{" in text
    assert (done.returncode, (done.stdout + done.stderr).decode()) == (0, "")


def test_prometheus_has_the_receipts_totals(gateway, tmp_path):
    receipts = gateway.receipts()

    def expected(figure):
        totals = dict.fromkeys(("default", AWKWARD_TENANT), 0.0)
        for receipt in receipts:
            totals[receipt["tenant"]] += float(figure(receipt) or 0)
        return pytest.approx(totals)

    with Prometheus(tmp_path / "prometheus", gateway) as prometheus:

        def found(series):
            return prometheus.query(f"sum by (tenant) ({series})", by="tenant")

        prometheus.wait_for("a scrape", lambda: prometheus.query("up == 1", by="job"))

        assert found("tacho_requests_total") == expected(lambda _: 1)
        assert found('tacho_tokens_total{type="input"}') == expected(
            lambda it: it["tokens"]["input"]
        )
        assert found('tacho_tokens_total{type="output"}') == {"default": 7, AWKWARD_TENANT: 11}
        assert found("tacho_cost_total") == expected(lambda it: it["cost"])
        assert found("tacho_ttft_seconds_sum * 1000") == expected(
            lambda it: it["latency"]["ttft_ms"]
        )
        assert found('tacho_itl_seconds_bucket{le="+Inf"}') == {"default": 1, AWKWARD_TENANT: 2}
        assert found("tacho_errors_total") == {"default": 1}
