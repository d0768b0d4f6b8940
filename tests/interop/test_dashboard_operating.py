"""The dashboard on real engines, during a cluster's outages, and with thousands of everything."""

import hashlib
import re

import pytest
from playwright.sync_api import expect

from harness.cluster import TOKEN, code, tokens
from harness.engines import LlamaCpp
from harness.gateway import Gateway, upstreams_config

THOUSANDS = 2_000
QUICK_SCRAPES = '[telemetry]\nscrape_interval = "1s"\n'


def show_engine(open_tab, gateway):
    """Sends a request and a benchmark, and gives the page with what they leave."""
    gateway.client.generate(prompt="The river runs", max_tokens=12)
    tab = open_tab(gateway)
    tab.sign_in(gateway.admin_token)
    tab.visit("Engines")
    expect(tab.card("real").get_by_role("row").filter(has_text="smol")).to_contain_text("tok/s")
    expect(tab.figure("Running")).to_have_text("0")
    tab.press("Benchmark real")
    tab.fill({"Output tokens": "8"})
    tab.confirm("Run")
    expect(tab.dialog()).to_contain_text("tok/s")
    tab.confirm("Done")

    def generated():
        return gateway.upstreams()["real"]["telemetry"]["output_tokens"]

    gateway.wait_for("the engine's count", lambda: generated() >= 20)
    expect(tab.figure("Output tokens")).to_have_text(f"{generated():,}")
    assert tab.accessibility_faults() == []
    return tab


def test_llama_cpp_is_shown_until_it_dies_and_then_why_and_since_when(open_tab, tmp_path):
    with (
        LlamaCpp(tmp_path / "llama", "--metrics") as engine,
        Gateway.configured(
            upstreams_config(real=engine) + QUICK_SCRAPES, tmp_path / "g"
        ) as gateway,
    ):
        tab = show_engine(open_tab, gateway)
        expect(tab.figure("Slots")).to_have_text("4")
        expect(tab.figure("KV cache")).to_have_count(0)

        engine.kill()

        expect(tab.card("real")).to_contain_text(re.compile(r"Down since [\d:]+\. .*refused"))
        expect(tab.main()).to_contain_text("No engine is in service for smol")
        expect(tab.figure("Running")).to_have_text("\N{EN DASH}")
        tab.visit("Benchmarks")
        expect(tab.row("real")).to_contain_text("engine's timings")
        tab.page.close()


@pytest.mark.parametrize("kind", ["vllm"])
def test_vllm_is_shown_with_its_own_figures(open_tab, tmp_path, request, kind):
    config = upstreams_config(real=request.getfixturevalue(kind)) + QUICK_SCRAPES
    with Gateway.configured(config, tmp_path / "gateway") as gateway:
        tab = show_engine(open_tab, gateway)
        expect(tab.card("real")).to_contain_text("vllm")
        expect(tab.figure("KV cache")).to_contain_text("%")
        expect(tab.figure("Time to first token")).to_contain_text("mean")
        tab.page.close()


def test_any_replica_shows_the_whole_cluster_and_says_what_an_outage_hides(open_tab, cluster):
    replicas = cluster.start(3)
    key = replicas[0].new_key("acme", {"budgets": [{"tokens": 100_000, "per": "day"}]})
    free = replicas[0].new_key("free")
    for replica in replicas:
        replica.chat(key).raise_for_status()
    tab = open_tab(replicas[1])
    tab.expected_failures.append("503")
    tab.sign_in(TOKEN)
    expect(tab.figure("Requests")).to_have_text("3")
    replicas[0].chat(replicas[0].new_key("spent", tokens(0)))
    tab.visit("Tenants")
    expect(tab.row("spent")).to_contain_text("Refused for budget")
    tab.visit("System")
    expect(tab.card("Replicas").locator(".badge")).to_have_text(["up"] * 3)

    replicas[2].process.kill()
    cluster.valkey.kill()
    expect(tab.main()).to_contain_text("Valkey cannot be used")
    expect(tab.card("Replicas").locator(".badge")).to_have_text(["up", "up", "lost"])
    expect(tab.main()).to_contain_text("last receipts arrive when it starts again")
    tab.go("tenants?name=acme")
    expect(tab.card("Limits")).to_contain_text(
        re.compile("cannot be read now.*100,000 tokens a day")
    )
    expect(tab.figure("Tokens this month")).to_have_text("75")

    cluster.postgres.kill()
    expect(tab.card("Keys")).to_contain_text(re.compile("this is as of .*PostgreSQL"))
    tab.press("New key")
    tab.press("Create key")
    expect(tab.dialog().get_by_role("alert")).to_contain_text("PostgreSQL cannot be reached")
    tab.confirm("Cancel")
    assert code(replicas[1].chat(free, model="unknown")) == "model_not_found"
    tab.visit("Refusals")
    expect(tab.row("free")).to_contain_text("model_not_found")
    tab.visit("Engines")
    expect(tab.figure("In flight from Tacho")).to_have_text("0")
    tab.visit("Overview")
    expect(tab.main()).to_contain_text("PostgreSQL cannot be used")

    cluster.postgres.start()
    cluster.valkey.start()
    expect(tab.page.locator("#connection")).to_have_text("Live")
    expect(tab.main()).not_to_contain_text("cannot be used")
    tab.page.close()


def test_thousands_of_tenants_keys_and_end_users_take_a_few_calls_a_page(start_node):
    node, tab = start_node()
    limits = {"budgets": [{"cost": "10.00", "per": "month"}]}
    numbers = [f"{number:04}" for number in range(THOUSANDS)]
    digest = {number: hashlib.sha256(number.encode()).hexdigest() for number in numbers}
    of_big = {"tenant": "tenant-0000", "limits": limits}
    manifest = {
        "tenants": [{"name": f"tenant-{number}", "limits": limits} for number in numbers],
        "keys": [{**of_big, "name": f"app-{it}", "key_sha256": digest[it]} for it in numbers],
        "end_users": [{**of_big, "id": f"person-{number}"} for number in numbers],
    }
    node.admin("POST", "apply", manifest).raise_for_status()
    node.chat({"key": "1234"}, user="person-1234").raise_for_status()
    calls = set()
    tab.page.on("request", lambda request: calls.add(request.url))

    for view, total, search, spent in [
        ("tenants", "2,001", "NANT-0000", "tenant-0000"),
        ("keys?tenant=tenant-0000", "2,000", "1234", "app-1234"),
        ("end-users?tenant=tenant-0000", "2,000", "1234", "person-1234"),
    ]:
        calls.clear()
        tab.go(view)
        expect(tab.page.locator(".pager")).to_contain_text(f"1\N{EN DASH}25 of {total}")
        tab.follow("Next page")
        expect(tab.page.locator(".pager")).to_contain_text(f"26\N{EN DASH}50 of {total}")
        expect(tab.page.locator(".budget")).to_have_count(25)
        tab.fill({"Search": search})
        expect(tab.page.locator("tbody tr")).to_have_text([re.compile(f"{spent}.*0.045 of 10.00")])
        assert len(calls) <= 8, calls

    calls.clear()
    tab.go("tenants?name=tenant-0000")
    expect(tab.card("Keys")).to_contain_text("All 2,000 keys")
    assert len(calls) <= 5, calls
    tab.go("overview")
    tab.page.get_by_label("Tenant").press_sequentially("1999")
    expect(tab.page.locator("datalist#tenants option")).to_have_count(1)
