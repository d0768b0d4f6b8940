"""Single sign-on in a browser, and an app's JWT, with a real provider: `oidc-provider`."""

from pathlib import Path

import openai
import pytest
from playwright.sync_api import expect

from harness.browser import Dashboard, chromium
from harness.cluster import HTTP, QUESTION, Replica, code
from harness.process import Process, free_port
from harness.scripted import Scripted

CONFIG = """
[[upstreams]]
name = "engine"
url = "{engine}"
kind = "compatible"

[[models]]
name = "chat"
upstreams = ["engine"]
price = {{ input = 0.10, output = 0.40 }}

[auth.jwt]
issuer = "{issuer}"
audience = "https://tacho.example"
tenant_claim = "team"

[admin.oidc]
issuer = "{issuer}"
client_id = "tacho"
client_secret_env = "OIDC_SECRET"
redirect_url = "{redirect}"
roles = [
  {{ group = "platform", role = "admin" }},
  {{ group = "leads", role = "tenant_admin", tenants = ["acme"] }},
  {{ group = "staff", role = "member", tenants = ["acme"] }},
]
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The provider is on `localhost` and Tacho on `127.0.0.1`, which are two sites."""
    folder, port, admin_port = tmp_path_factory.mktemp("sign-in"), free_port(), free_port()
    issuer, redirect = f"http://localhost:{port}", f"http://127.0.0.1:{admin_port}/auth/callback"
    command = ["node", Path(__file__).parent / "node" / "provider.js", str(port), redirect]
    with (
        Process(command, folder / "provider", {}) as provider,
        Scripted() as engine,
        chromium() as browser,
    ):
        provider.wait_for("its port", lambda: "listening" in provider.output())
        gateway = Replica(
            folder / "gateway", CONFIG.format(engine=engine.url, issuer=issuer, redirect=redirect)
        )
        gateway.admin_listen = f"127.0.0.1:{admin_port}"
        gateway.environment["OIDC_SECRET"] = "a secret: with/odd+characters"
        with gateway.start().process:
            limits = {"per_end_user": {"budgets": [{"tokens": 1_000, "per": "day"}]}}
            gateway.new_key("acme", limits, name="shared chat")
            yield gateway, issuer, browser, provider


@pytest.fixture
def sign_in(site):
    gateway, issuer, browser, _ = site
    tabs = []

    def as_person(login, *failures):
        tab = Dashboard(browser, gateway.admin_url)
        tabs.append(tab)
        tab.expected_origins.append(f"{issuer}/")
        # The browser asks each site for an icon.
        tab.expected_failures += ["404", *failures]
        tab.page.goto(tab.url)
        tab.page.get_by_role("link", name="Use single sign-on").click()
        tab.page.locator("[name=login]").fill(login)
        tab.page.locator("[name=password]").fill("any")
        tab.press("Sign-in")
        tab.press("Continue")
        return tab

    yield as_person
    for tab in tabs:
        tab.page.close()
        assert tab.faults == []


def pages(tab):
    return tab.page.get_by_role("navigation").get_by_role("link")


def test_an_admin_signs_in_is_named_in_the_audit_trail_and_signs_out(site, sign_in):
    gateway, *_ = site
    tab = sign_in("ann+platform")
    expect(tab.heading("Overview")).to_be_visible()
    assert tab.page.evaluate("document.cookie") == ""
    tab.visit("Tenants")
    tab.press("New tenant")
    tab.page.get_by_label("Name").fill("made by ann")
    tab.press("Create tenant")
    expect(tab.heading("made by ann")).to_be_visible()
    entry = gateway.get("audit")["data"][0]
    assert (entry["actor"], entry["verified"]) == ("ann@example.com", True)

    (cookie,) = tab.page.context.cookies(tab.url)
    stolen = {"cookie": f"{cookie['name']}={cookie['value']}"}
    assert HTTP.get(f"{tab.url}admin/v1/me", headers=stolen).status_code == 200
    tab.press("Sign out")
    expect(tab.heading("Sign in to Tacho")).to_be_visible()
    assert HTTP.get(f"{tab.url}admin/v1/me", headers=stolen).status_code == 401
    assert tab.page.context.cookies(tab.url) == []


def test_a_member_makes_uses_and_revokes_a_key_and_sees_nothing_else(site, sign_in):
    gateway, *_ = site
    tab = sign_in("bob+staff")
    expect(tab.heading("bob@example.com")).to_be_visible()
    expect(pages(tab)).to_have_text(["Requests", "Account"])
    tab.press("New key")
    tab.page.get_by_label("Name").fill("laptop")
    tab.press("Create key")
    key = {"key": tab.page.locator("code.secret").inner_text()}
    tab.press("Done")
    assert gateway.chat(key).status_code == 200
    expect(tab.card("Your budgets")).to_contain_text("25 of 1,000 tokens")
    expect(tab.card("Keys")).not_to_contain_text("shared chat")

    tab.visit("Requests")
    tab.card("Receipts").get_by_role("link").click()
    expect(tab.figure("End user")).to_have_text("bob@example.com")
    tab.page.goto(f"{tab.url}#/engines")
    tab.press("Revoke")
    tab.press("Revoke key")
    expect(tab.card("Keys")).to_contain_text("revoked")
    assert code(gateway.chat(key)) == "invalid_api_key"


def test_a_tenant_s_admin_sees_their_tenant_and_its_end_users(site, sign_in):
    gateway, *_ = site
    key = gateway.new_key("acme")
    for user in ["<b>dora</b>", "emil"]:
        gateway.chat(key, user=user).raise_for_status()
    tab = sign_in("cy+leads")
    tab.visit("Tenants")
    expect(tab.card("Usage and budgets").get_by_role("link")).to_have_text(["acme"])
    tab.page.get_by_role("link", name="acme").click()
    expect(tab.card("Keys")).to_contain_text("shared chat")
    expect(tab.card("End users")).to_contain_text("emil")
    tab.card("End users").get_by_label("End user").fill("DORA")
    tab.page.keyboard.press("Enter")
    expect(tab.card("End users").get_by_role("link")).to_have_text(["<b>dora</b>"])


def test_someone_with_no_role_gets_no_session(sign_in):
    tab = sign_in("eve+guests", "401")
    expect(tab.page.locator("body")).to_contain_text("none of the groups")
    assert all("session" not in cookie["name"] for cookie in tab.page.context.cookies(tab.url))


def test_an_app_s_token_works_in_the_sdk_even_with_the_provider_down(site):
    gateway, issuer, _, provider = site

    def client_for(audience):
        form = {"grant_type": "client_credentials", "resource": audience}
        token = HTTP.post(f"{issuer}/token", data=form, auth=("search-app", "secret")).json()
        return openai.OpenAI(
            base_url=gateway.base_url, api_key=token["access_token"], max_retries=0
        )

    ours, foreign = client_for("https://tacho.example"), client_for("https://other.example")
    provider.kill()
    assert ours.chat.completions.create(**QUESTION).choices[0].message.content == "a"
    assert len(gateway.get("requests?tenant=acme&key_id=jwt&end_user=search-app")["data"]) == 1
    with pytest.raises(openai.AuthenticationError, match="another audience"):
        foreign.chat.completions.create(**QUESTION)
