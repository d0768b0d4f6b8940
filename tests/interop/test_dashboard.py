"""The dashboard in a browser, on the built-in engine and real traffic."""

import re
import sys
import uuid
from pathlib import Path

import httpx2
import openai
import pytest
from playwright.sync_api import expect

from harness.calls import Client
from harness.engines import HUB_VARIABLES
from harness.gateway import Gateway, upstreams_config
from harness.process import run

CONFIG = """
telemetry = { scrape_interval = "1s" }

[[upstreams]]
name = "local"
kind = "builtin"
model = "HuggingFaceTB/SmolLM2-135M-Instruct"

[[models]]
name = "smol"
upstreams = ["local"]
price = { input = 0.10, cached_input = 0.01, output = 0.40 }
"""
# The engine drafts by looking in the prompt, so a prompt that repeats itself is drafted from.
REFRAIN = "The river runs past the old mill and out to the sea. " * 4


@pytest.fixture(scope="module")
def builtin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    (folder / "tacho.toml").write_text(CONFIG)
    with Gateway(folder, "smol", "--config", folder / "tacho.toml", **HUB_VARIABLES) as it:
        yield it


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
    assert tab.accessibility_faults() == []
    tab.press("Sign in")
    expect(page.get_by_role("alert")).to_contain_text("did not accept")
    page.get_by_label("Admin token").fill(builtin.admin_token)
    tab.press("Sign in")
    tab.settle()
    page.reload()
    tab.press("Sign out")

    expect(tab.heading("Sign in to Tacho")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_token_in_the_url_is_taken_out_of_it(tab, builtin):
    assert builtin.admin_token not in tab.page.url


def test_a_new_gateway_leads_to_a_first_metered_request(open_tab, ollama, tmp_path):
    with Gateway.configured(upstreams_config(ollama=ollama), tmp_path / "gateway") as gateway:
        admin(gateway, "DELETE", "tenants/default")
        tab = open_tab(gateway)
        tab.sign_in(gateway.admin_token)
        steps = tab.main().locator("header .badge")
        expect(steps).to_have_text(["done", "to do", "to do", "to do"])

        tab.press("New tenant")
        tab.fill({"Name": "first"})
        tab.confirm("Create tenant")
        tab.confirm("Create key")
        tab.take_secret()
        tab.follow("Try it in the playground")
        tab.fill({"Model": "smol:latest", "Most output tokens": "8", "Message": "Say hello."})
        tab.press("Send")
        expect(tab.figure("Tokens")).to_contain_text("+")
        (receipt,) = gateway.receipts()
        expect(tab.figure("Tokens")).to_have_text("{input} + {output}".format(**receipt["tokens"]))
        tab.visit("Get started")
        expect(steps).to_have_text(["done"] * 4)
        tab.expected_failures = ["net::ERR_"]

    expect(tab.page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(steps).to_have_count(4)


def test_the_playground_shows_the_receipt_as_the_reply_streams_and_can_stop_it(tab, builtin):
    name, _ = new_tenant(builtin)
    tab.go(f"playground?tenant={name}&max_tokens=1500")
    tab.fill({"Message": "Write a very long story about a river, in ten chapters."})
    tab.page.get_by_label("Message", exact=True).press("Enter")

    expect(tab.page.locator(".message.assistant p")).not_to_be_empty()
    expect(tab.figure("Running for")).to_be_visible()
    expect(tab.figure("Time to first token")).to_have_text(re.compile(r"\d m?s"))
    expect(tab.figure("Output tokens")).to_contain_text("≈")
    tab.press("Stop")

    expect(tab.figure("Total time")).to_be_visible()
    tab.follow("Open in full")
    expect(tab.page.locator("h1 .badge")).to_have_text("cancelled")
    expect(tab.figure("Tags")).to_have_text("source=playground")


@pytest.mark.parametrize(
    ("client", "command"),
    [
        ("curl", ["bash", "-c"]),
        ("OpenAI SDK for Python", [sys.executable, "-c"]),
        ("Anthropic SDK for Python", [sys.executable, "-c"]),
        ("OpenAI SDK for JavaScript", ["node", "--input-type=module", "--eval"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_snippet_runs_as_it_is_pasted_whatever_the_model_is_called(start_node, client, command):
    model = 'it\'s "$(odd)" `name`'
    node, tab = start_node(model=f"[[models]]\nname = '''{model}'''\nupstreams = ['engine']")
    key = node.new_key("acme")
    tab.go(f"keys?id={key['id']}")
    tab.fill({"Client": client, "Model": model})
    expect(tab.page.locator("pre")).to_contain_text("odd")

    text = tab.page.locator("pre").inner_text()
    run([*command, text], {"TACHO_KEY": key["key"]}, cwd=Path(__file__).parent)

    (receipt,) = node.get("requests")["data"]
    assert (receipt["model"], receipt["outcome"]) == (model, "ok")


def test_the_overview_adds_up_a_tenants_traffic(tab, builtin):
    name, client = new_tenant(builtin)
    output = sum(ask(client).body["usage"]["completion_tokens"] for _ in range(3))
    fail(client)
    tab.visit("Overview")

    tab.fill({"Tenant": name})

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
    expect(engine).to_contain_text("Of the drafts that were long enough")
    expect(tab.figure("KV cache")).to_contain_text("%")
    expect(engine.locator(".spark")).to_have_count(4)
    expect(engine).to_contain_text("The whole server since it started")
    expect(engine.get_by_role("row").filter(has_text="smol")).to_contain_text("tok/s")


def test_filters_narrow_the_list_and_a_poll_keeps_what_is_being_typed(tab, builtin):
    name, client = new_tenant(builtin)
    ask(client, user="ada")
    fail(client)
    ask(builtin.client)
    tab.visit("Requests")
    page, outcomes = tab.page, tab.card("Receipts").locator(".badge")

    tab.fill({"Tenant": name})
    expect(outcomes).to_have_text(["failed", "ok"])
    expect(tab.row("failed")).to_contain_text("upstream_refused")
    page.get_by_text("More filters").click()
    page.get_by_label("End user").press_sequentially("ada")
    ask(client, user="grace")
    expect(outcomes).to_have_text(["ok", "failed", "ok"])
    page.keyboard.press("Enter")
    expect(outcomes).to_have_text(["ok"])
    tab.fill({"Outcome": "failed"})
    expect(tab.heading("No receipt matches")).to_be_visible()

    tab.follow("Clear filters")
    for label in ("Tenant", "Outcome", "End user"):
        expect(page.get_by_label(label)).to_have_value("")


def test_a_receipt_is_a_timeline_on_both_clocks(tab, builtin):
    receipt = builtin.receipt(ask(builtin.client, stream=True).request_id)
    latency, engine = receipt["latency"], receipt["engine"]

    tab.go(f"requests?id={receipt['id']}")

    ours, its = tab.phases("Gateway"), tab.phases("Engine")
    scale = latency["total_ms"] / sum(width for _, width in ours)
    first = [label for label, _ in ours].index("Prefill") + 1
    drawn_ms = [
        sum(width for _, width in part) * scale for part in (ours[:first], its[:1], its[1:])
    ]
    true_ms = [latency["ttft_ms"], engine["prefill_ms"], engine["decode_ms"]]
    assert drawn_ms == pytest.approx(true_ms, abs=latency["total_ms"] / 1000)


def test_what_a_failed_request_does_not_know_is_not_zero(tab, builtin):
    fail(builtin.client)

    tab.go(f"requests?id={builtin.receipts()[0]['id']}")

    expect(tab.card("Timeline")).to_contain_text("The engine gave no times")
    expect(tab.figure("Time to first token")).to_have_text("\N{EN DASH}")
    expect(tab.figure("Output")).to_have_count(0)


def test_a_cache_miss_is_ranked_and_drawn_on_its_requests_timeline(tab, builtin):
    name, client = new_tenant(builtin)
    for minute in range(3):
        system = {"role": "system", "content": f"It is 09:0{minute}. {REFRAIN * 2}"}
        client.generate(messages=[system, {"role": "user", "content": REFRAIN}], max_tokens=2)

    tab.go(f"cache-misses?tenant={name}")

    worst = tab.card("Causes").locator("tbody tr").first
    expect(worst).to_contain_text("System changed")
    expect(worst.locator("[data-label=Requests]")).to_have_text("2")
    worst.get_by_role("link", name="Explain one").click()
    assert [label for label, _ in tab.phases("Causes")] == ["Cache miss"]
    expect(tab.card("What happened")).to_contain_text("system prompt")
