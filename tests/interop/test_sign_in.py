"""Single sign-on in a browser, and an app's JWT, with a real provider: `oidc-provider`."""

import openai
import pytest
from playwright.sync_api import expect

from harness.cluster import HTTP, QUESTION, Replica
from harness.provider import Provider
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
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sign-in")
    with Provider(folder / "provider") as provider, Scripted() as engine:
        config = CONFIG.format(engine=engine.url, issuer=provider.issuer) + provider.settings
        gateway = Replica(folder / "gateway", config)
        with provider.start_client(gateway).process:
            gateway.new_key("acme")
            yield gateway, provider


@pytest.fixture
def sign_in(site, open_tab):
    gateway, provider = site

    def as_person(login, *failures):
        tab = open_tab(gateway)
        tab.expected_failures += failures
        tab.sign_in_as(login, provider.issuer)
        return tab

    return as_person


def test_an_admin_signs_in_is_named_in_the_audit_trail_and_signs_out(site, sign_in):
    gateway, *_ = site
    tab = sign_in("ann+platform")
    tab.settle()
    assert tab.page.evaluate("document.cookie") == ""
    tab.visit("Tenants")
    tab.press("New tenant")
    tab.fill({"Name": "made by ann"})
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


def test_someone_with_no_role_gets_no_session(sign_in):
    tab = sign_in("eve+guests", "401")
    expect(tab.page.locator("body")).to_contain_text("none of the groups")
    assert all("session" not in cookie["name"] for cookie in tab.page.context.cookies(tab.url))


def test_an_app_s_token_works_in_the_sdk_even_with_the_provider_down(site):
    gateway, provider = site
    issuer = provider.issuer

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
