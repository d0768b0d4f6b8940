"""The dashboard in a browser, on the built-in engine and real traffic."""

import json
import re
import uuid

import httpx2
import openai
import pytest
from playwright.sync_api import expect

from harness.browser import Dashboard, chromium
from harness.calls import Client
from harness.cluster import TOKEN
from harness.engines import HUB_VARIABLES
from harness.gateway import Gateway, upstreams_config

CONFIG = """
telemetry = { scrape_interval = "1s" }

[[upstreams]]
name = "local"
kind = "builtin"
model = "HuggingFaceTB/SmolLM2-135M-Instruct"

[[models]]
name = "smol"
upstreams = ["local"]
price = { input = 0.10, output = 0.40 }
"""
HOSTILE = "<img src=x onerror=alert(1)>\"'</td><script>alert(2)</script>&amp;/?#%"
# The engine drafts by looking in the prompt, so a prompt that repeats itself is drafted from.
REFRAIN = "The river runs past the old mill and out to the sea. " * 4


@pytest.fixture(scope="module")
def browser():
    with chromium() as it:
        yield it


@pytest.fixture(scope="module")
def builtin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    (folder / "tacho.toml").write_text(CONFIG)
    with Gateway(folder, "smol", "--config", folder / "tacho.toml", **HUB_VARIABLES) as it:
        yield it


@pytest.fixture
def open_tab(browser):
    tabs = []

    def open_one(gateway, **options):
        tabs.append(Dashboard(browser, gateway.admin_url, **options))
        return tabs[-1]

    yield open_one
    for tab in tabs:
        tab.page.close()
        assert tab.faults == []


@pytest.fixture
def tab(open_tab, builtin):
    it = open_tab(builtin)
    it.sign_in(builtin.admin_token)
    return it


def admin(gateway, method, route, **body):
    url = f"{gateway.admin_url}/admin/v1/{route}"
    headers = {"authorization": f"Bearer {gateway.admin_token}"}
    return httpx2.request(method, url, headers=headers, json=body or None).raise_for_status()


def new_tenant(gateway, name=None):
    """Its name, and a client with a key of its own."""
    name = name or uuid.uuid4().hex[:8]
    admin(gateway, "POST", "tenants", name=name)
    key = admin(gateway, "POST", "keys", tenant=name, name=name).json()["key"]
    return name, Client(gateway.base_url, key, "smol")


def ask(client, **request):
    return client.generate(**{"prompt": REFRAIN + "The river", "max_tokens": 12, **request})


def fail(client):
    with pytest.raises(openai.BadRequestError):
        ask(client, logit_bias={"99999999": 1})


def test_only_the_right_token_signs_in_and_it_lasts_until_signing_out(open_tab, builtin):
    tab = open_tab(builtin)
    page, tab.expected_failures = tab.page, ["401"]
    page.goto(tab.url)

    page.get_by_label("Admin token").fill("wrong")
    tab.press("Sign in")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    page.get_by_label("Admin token").fill(builtin.admin_token)
    tab.press("Sign in")
    expect(tab.heading("Overview")).to_be_visible()
    page.reload()
    tab.press("Sign out")

    expect(tab.heading("Sign in to Tacho")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_token_in_the_url_is_taken_out_of_it(tab):
    assert tab.page.url == tab.url


def test_the_read_only_token_is_told_why_it_cannot_change_anything(open_tab, builtin):
    tab = open_tab(builtin)
    tab.expected_failures = ["403"]
    tab.sign_in((builtin.data_dir / "admin-read-token").read_text().strip())
    tab.visit("Tenants")

    tab.press("New tenant")
    tab.page.get_by_label("Name").fill("never")
    with tab.page.expect_response(lambda it: it.request.method == "POST") as refusal:
        tab.press("Create tenant")

    expect(tab.page.get_by_role("alert")).to_have_text(refusal.value.json()["error"]["message"])


def test_a_new_gateway_has_empty_states_and_its_end_is_noticed(open_tab, ollama, tmp_path):
    with Gateway.configured(upstreams_config(ollama=ollama), tmp_path / "gateway") as gateway:
        admin(gateway, "DELETE", "tenants/default")
        tab = open_tab(gateway)
        tab.sign_in(gateway.admin_token)
        expect(tab.heading("No requests in this period")).to_be_visible()
        tab.visit("Requests")
        expect(tab.heading("No requests yet")).to_be_visible()
        tab.visit("Tenants")
        expect(tab.heading("No tenants yet")).to_be_visible()
        tab.visit("Engines")
        # Ollama has no metrics, so the gateway's own count is its only figure.
        expect(tab.card("ollama").locator("dt")).to_have_text(["In flight from Tacho"])
        tab.expected_failures = ["net::ERR_"]

    expect(tab.page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_the_overview_adds_up_a_tenants_traffic(tab, builtin):
    name, client = new_tenant(builtin)
    output = sum(ask(client).body["usage"]["completion_tokens"] for _ in range(3))
    fail(client)

    tab.page.get_by_label("Tenant").select_option(name)

    expect(tab.figure("Requests")).to_have_text("4")
    expect(tab.figure("Error rate")).to_have_text("25%")
    expect(tab.figure("Output tokens")).to_have_text(str(output))
    expect(tab.page.locator(".chart .bar.bad")).to_have_count(1)
    for title in ("Time to first token", "Inter-token latency"):
        expect(tab.figure(title)).to_have_text(re.compile(r"\d m?s"))
        expect(tab.card(title).locator("circle, .line")).not_to_have_count(0)


def test_an_engine_has_a_live_strip_and_a_draft_curve(tab, builtin):
    ask(builtin.client, max_tokens=24)

    tab.visit("Engines")

    engine = tab.card("local")
    expect(engine.get_by_role("img", name="Draft acceptance by position")).to_be_visible()
    expect(tab.figure("KV cache")).to_contain_text("%")
    expect(engine.locator(".spark")).to_have_count(4)
    expect(engine).to_contain_text("The whole server since it started")
    expect(engine.get_by_role("row").filter(has_text="smol")).to_contain_text("tok/s")


def test_a_key_is_created_used_against_a_budget_and_revoked(tab, builtin):
    page = tab.page
    tab.visit("Tenants")
    tab.press("New tenant")
    page.get_by_role("dialog").get_by_label("Name").fill("acme")
    page.get_by_role("dialog").get_by_label("Budget").fill("1000")
    page.get_by_role("dialog").get_by_label("Period").select_option("total")
    tab.press("Create tenant")
    expect(tab.heading("No keys yet")).to_be_visible()

    tab.press("New key")
    tab.press("Create key")
    secret = page.locator(".secret").inner_text()
    client = Client(builtin.base_url, secret, "smol")
    used = ask(client).body["usage"]["total_tokens"]
    expect(page.locator(".budget")).to_contain_text(f"{used} of 1,000 tokens")
    # A poll brought that figure, and left the dialog open.
    tab.press("Done")
    expect(page.locator("body")).not_to_contain_text(secret)

    tab.press("Revoke")
    tab.press("Revoke key")
    expect(tab.card("Keys").locator(".badge")).to_have_text("revoked")
    with pytest.raises(openai.AuthenticationError):
        ask(client)


def test_filters_narrow_the_list_and_a_poll_keeps_what_is_being_typed(tab, builtin):
    name, client = new_tenant(builtin)
    ask(client, user="ada")
    fail(client)
    ask(builtin.client)
    tab.visit("Requests")
    page, outcomes = tab.page, tab.card("Receipts").locator(".badge")

    page.get_by_label("Tenant").select_option(name)
    expect(outcomes).to_have_text(["failed", "ok"])
    page.get_by_label("End user").press_sequentially("ada")
    ask(client, user="grace")
    expect(outcomes).to_have_text(["ok", "failed", "ok"])
    page.keyboard.press("Enter")
    expect(outcomes).to_have_text(["ok"])
    page.get_by_label("Outcome").select_option("failed")
    expect(tab.heading("No request matches")).to_be_visible()

    page.get_by_role("link", name="Clear filters").click()
    for label in ("Tenant", "Outcome", "End user"):
        expect(page.get_by_label(label)).to_have_value("")


def test_a_receipt_is_a_timeline_on_both_clocks(tab, builtin):
    receipt = builtin.receipt(ask(builtin.client, stream=True).request_id)
    latency, engine = receipt["latency"], receipt["engine"]
    tab.visit("Requests")

    tab.card("Receipts").get_by_role("link").first.click()

    def widths(lane):
        bars = tab.page.get_by_role("img", name=lane).locator("rect").all()
        return [float(bar.get_attribute("width").rstrip("%")) for bar in bars]

    expect(tab.page.get_by_text(receipt["id"])).to_be_visible()
    queue, first, total = latency["queue_ms"], latency["ttft_ms"], latency["total_ms"]
    ours, its = widths("Gateway: Queue"), widths("Engine: Prefill")
    drawn_ms = [width * total / sum(ours) for width in ours + its]
    true_ms = [queue, first - queue, total - first, engine["prefill_ms"], engine["decode_ms"]]
    assert drawn_ms == pytest.approx(true_ms, abs=total / 1000)


def test_what_a_failed_request_does_not_know_is_not_zero(tab, builtin):
    fail(builtin.client)
    tab.visit("Requests")

    tab.card("Receipts").get_by_role("link").first.click()

    expect(tab.card("Timeline")).to_contain_text("The engine gave no times")
    expect(tab.figure("Time to first token")).to_have_text("\N{EN DASH}")
    expect(tab.figure("Output")).to_have_count(0)


def test_hostile_names_stay_text_and_fit_a_phone(open_tab, builtin):
    name, client = new_tenant(builtin, HOSTILE + "W" * 150)
    ask(client, user=name, extra_headers={"x-tacho-tags": f"<b>={json.dumps(HOSTILE)}"})
    tab = open_tab(builtin, viewport={"width": 390, "height": 800}, color_scheme="dark")
    page = tab.page

    def check(shows_name):
        expect(shows_name).to_contain_text(name)
        expect(page.locator(":is(main, dialog) :is(img, script, b)")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

    tab.sign_in(builtin.admin_token)
    check(page.get_by_label("Tenant"))
    tab.visit("Tenants")
    check(tab.card("Usage and budgets"))
    page.get_by_role("link", name=name).click()
    check(tab.card("Keys"))
    tab.press("Revoke")
    check(page.get_by_role("dialog"))
    tab.press("Cancel")
    page.get_by_role("link", name="Its requests").click()
    check(tab.card("Receipts"))
    tab.card("Receipts").get_by_role("link").click()
    check(tab.figure("End user"))
    expect(tab.figure("Tags")).to_contain_text("<img src=x onerror=alert(1)>")


def test_any_replica_shows_the_whole_cluster_and_says_what_an_outage_hides(open_tab, cluster):
    replicas = cluster.start(3)
    key = replicas[0].new_key("acme")
    for replica in replicas:
        replica.chat(key).raise_for_status()
    tab = open_tab(replicas[1])
    tab.sign_in(TOKEN)
    expect(tab.figure("Requests")).to_have_text("3")
    expect(tab.card("Replicas").locator(".badge")).to_have_text(["up"] * 3)

    replicas[2].process.kill()
    cluster.valkey.kill()
    expect(tab.page.get_by_text("Valkey cannot be used")).to_be_visible()
    expect(tab.card("Replicas").locator(".badge")).to_have_text(["up", "up", "lost"])
    expect(tab.page.get_by_text("last receipts arrive when it starts again")).to_be_visible()
    tab.expected_failures.append("503")
    cluster.postgres.kill()
    expect(tab.page.get_by_text("PostgreSQL cannot be reached")).to_be_visible()
