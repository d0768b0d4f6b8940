"""Changing things on the dashboard: what is typed is what is stored, whatever goes wrong."""

import hashlib
import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness.cluster import code

DASHBOARD = Path(__file__).parents[2] / "gateway/src/admin/dashboard"
# Each is what someone types, and what that is as money and as a count. None is a refusal.
NUMBERS = [
    ("25", "25", 25),
    ("25.00", "25.00", None),
    ("25,50", "25.50", None),
    (" $25.5 ", "25.5", None),
    ("25,50 USD", "25.50", None),
    ("50¢", None, None),
    ("€25", None, None),
    ("1.125M", None, None),
    (".5", "0.5", None),
    ("0,005", "0.005", None),
    ("2,550", None, 2550),
    ("2.550", None, 2550),
    ("1,234.56", "1234.56", None),
    ("1.234,56", "1234.56", None),
    ("1\u202f234,5", "1234.5", None),
    ("1,000,000", "1000000", 1_000_000),
    ("1.5M", None, 1_500_000),
    ("200 k", None, 200_000),
    ("1,23,4", None, None),
    ("1e3", None, None),
    ("-5", None, None),
    ("0.0000000001", None, None),
    ("9007199254740993", "9007199254740993", None),
]
PARSE = """async (texts) => {
    const { NumberError, parseDecimal, parseWhole } = await import("./dashboard/lib/numbers.js");
    const attempt = (parse, text) => {
        try { return parse(text); }
        catch (error) { if (error instanceof NumberError) return null; throw error; }
    };
    return texts.map((text) => [text, attempt(parseDecimal, text), attempt(parseWhole, text)]);
}"""
INSTANT = """async ([local, zone]) => {
    const { instantOf } = await import("./dashboard/lib/zones.js");
    return new Date(instantOf(local, zone)).toISOString().slice(0, 16);
}"""


def alert(tab):
    return tab.dialog().get_by_role("alert")


def unfold(tab, title):
    tab.dialog().get_by_text(title, exact=True).click()
    return tab.dialog().locator("details").filter(has_text=title)


def lose_the_next_answer(tab, pattern):
    """The gateway gets the call, and the browser does not get its answer."""
    tab.expected_failures.append("net::ERR_")

    def lose(route):
        route.fetch()
        route.abort()

    tab.page.route(pattern, lose, times=1)


def test_numbers_and_times_are_read_as_people_type_them(start_node):
    _, tab = start_node()
    assert tab.page.evaluate(PARSE, [text for text, *_ in NUMBERS]) == list(map(list, NUMBERS))
    for local, zone, utc in [
        ("2026-01-01", "Asia/Kathmandu", "2025-12-31T18:15"),
        ("2026-03-29T02:30", "Europe/Paris", "2026-03-29T01:30"),
        ("2026-10-25T02:30", "Europe/Paris", "2026-10-25T00:30"),
        ("2026-09-06", "America/Santiago", "2026-09-06T04:00"),
    ]:
        assert tab.page.evaluate(INSTANT, [local, zone]) == utc


def test_every_field_of_a_tenant_is_set_and_an_edit_sends_only_what_it_changes(start_node):
    node, tab = start_node()
    tab.visit("Tenants")
    tab.press("New tenant")
    tab.fill({"Name": "acme", "Time zone": "Europe/Paris", "Requests a minute": "1,200"})
    tab.press("Add a budget")
    tab.fill({"Amount": "25.00", "Warn at, %": "62,5"})
    tab.press("Create tenant")
    expect(alert(tab)).to_have_text("Unit is needed.")
    tab.fill({"Unit": "tokens"})
    tab.press("Create tenant")
    expect(alert(tab)).to_have_text("Amount must be a whole number, with no decimals.")
    expect(tab.dialog().get_by_label("Amount")).to_be_focused()
    tab.fill({"Unit": "cost", "Amount": "2,550"})
    tab.press("Create tenant")
    expect(alert(tab)).to_have_text("Amount could mean two amounts. Write 2550 or 2.55.")
    tab.fill({"Amount": "25,50"})
    each = unfold(tab, "For each end user")
    each.get_by_role("button", name="Add a budget").click()
    tab.fill({"Amount": "200k", "Unit": "tokens", "Period": "day"}, each)
    for label in ("Refuse requests once it is spent", "Count cached input"):
        each.get_by_label(label).uncheck()
    by_model = unfold(tab, "By model")
    tab.press("Add a model")
    tab.fill({"Model": "chat", "Requests at once": "4"}, by_model)
    by_tag = unfold(tab, "By tag")
    tab.press("Add a tag")
    tab.fill({"Tag": "team=search", "Tokens a minute": "9000"}, by_tag)
    unfold(tab, "More settings").get_by_label("external upstreams").uncheck()
    tab.fill({"Models": "some", "Allowed models": "chat, claude-*\n", "Weight": "3"})
    tab.fill({"Metadata": '{"desk": 41}'})
    assert tab.accessibility_faults() == []
    tab.confirm("Create tenant")

    daily = {"tokens": 200_000, "per": "day", "count_cached": False, "enforce": False}
    wanted = {
        "timezone": "Europe/Paris",
        "models": ["chat", "claude-*"],
        "weight": 3,
        "allow_external": False,
        "metadata": {"desk": 41},
        "limits": {
            "requests_per_minute": 1200,
            "budgets": [{"cost": "25.50", "per": "month", "warn_at": 0.625}],
            "per_end_user": {"budgets": [daily]},
            "per_model": {"chat": {"concurrency": 4}},
            "per_tag": {"team=search": {"tokens_per_minute": 9000}},
        },
    }
    assert node.get("tenants/acme").items() >= wanted.items()

    tab.press("Edit")
    node.admin("PATCH", "tenants/acme", {"weight": 9})
    tab.fill({"Requests a minute": ""}, tab.dialog().locator("fieldset > .fields"))
    tab.confirm("Save")
    del wanted["limits"]["requests_per_minute"]
    assert node.get("tenants/acme").items() >= {**wanted, "weight": 9}.items()
    tab.follow("History")
    expect(tab.row("Changed a tenant").last).to_contain_text("weight 3 → 9")

    tab.go("tenants?name=acme")
    tab.expected_failures += ["404", "409"]
    tab.press("Delete")
    tab.fill({"The name": "acme"})
    tab.confirm("Delete tenant")
    tab.press("New tenant")
    tab.fill({"Name": "acme"})
    tab.press("Create tenant")
    expect(alert(tab)).to_have_text("Name is or was another tenant's, and a name is never reused.")


def test_an_edit_keeps_what_another_has_changed_meanwhile_or_is_refused(start_node):
    node, tab = start_node(timezone_id="Asia/Kolkata")
    long_id = {"crm": 1234567890123456789}
    node.admin("POST", "tenants", {"name": "acme", "metadata": long_id})
    own_limits = "dialog fieldset > .fields"
    budgets = [{"cost": "500.00", "per": "month"}]
    tab.go("tenants?name=acme")
    tab.press("Edit")
    node.admin("PATCH", "tenants/acme", {"limits": {"budgets": budgets, "concurrency": 2}})
    tab.fill({"Requests a minute": "7", "Requests at once": "3"}, tab.page.locator(own_limits))
    tab.fill({"Time zone": "Asia/Kolkata"})
    tab.press("Save")
    expect(alert(tab)).to_contain_text('"concurrency" has been changed since you opened this')
    tab.fill({"Requests at once": ""}, tab.page.locator(own_limits))
    tab.confirm("Save")
    stored = node.get("tenants/acme")
    assert stored["limits"] == {"requests_per_minute": 7, "concurrency": 2, "budgets": budgets}
    assert (stored["timezone"], stored["metadata"]) == ("Asia/Kolkata", long_id)

    node.admin("PUT", "tenants/acme/end-users/ann", {"limits": {"concurrency": 1}})
    tab.go("end-users?tenant=acme&id=ann")
    tab.press("Edit")
    node.admin(
        "PUT", "tenants/acme/end-users/ann", {"limits": {"concurrency": 1}, "disabled": True}
    )
    tab.fill({"Requests at once": "5"})
    tab.confirm("Save")
    wanted = {"limits": {"concurrency": 5}, "disabled": True}
    assert node.get("tenants/acme/end-users/ann").items() >= wanted.items()


def test_the_playground_never_spends_from_a_key_of_another_tenant_than_it_shows(start_node):
    node, tab = start_node()
    of_acme, _, of_beta = (node.new_key(tenant) for tenant in ("acme", "acme", "beta"))
    tab.go(f"playground?key={of_acme['id']}")
    expect(tab.card("Chat")).to_be_visible()
    expect(tab.page.get_by_label("Key", exact=True)).to_have_value(of_acme["id"])

    tab.fill({"Tenant": "beta"})

    expect(tab.heading("Choose a key")).to_be_visible()
    expect(tab.page.get_by_label("Key", exact=True)).to_contain_text(of_beta["id"])


def test_the_whole_life_of_a_key(start_node):
    node, tab = start_node(timezone_id="Asia/Tokyo")
    tab.visit("Keys")
    tab.press("New key")
    tab.fill({"Tenant": "default", "Name": "laptop", "Expires": "2100-01-01T09:00"})
    unfold(tab, "More settings")
    tab.fill({"Owner": "ann", "Priority": "batch"})
    tab.confirm("Create key")
    for _ in range(3):
        tab.page.keyboard.press("Escape")
    first = {"key": tab.take_secret()}
    expect(tab.page.locator("body")).not_to_contain_text(first["key"])
    (stored,) = node.get("keys?owner=ann")["data"]
    assert (stored["expires_at"], stored["priority"]) == ("2100-01-01T00:00:00.000Z", "batch")

    tab.follow("laptop")
    state = tab.page.locator("h1 .badge")
    for verb, badge, status in [("Disable", "disabled", 401), ("Enable", "active", 200)]:
        tab.press(verb)
        tab.confirm(f"{verb} key")
        expect(state).to_have_text(badge)
        assert node.chat(first).status_code == status
    expect(tab.figure("Tokens this month")).to_have_text("25")
    tab.press("Edit")
    tab.fill({"Name": "desk", "Expires": ""})
    tab.confirm("Save")
    expect(tab.figure("Expires")).to_have_text("Never")
    tab.press("Rotate")
    tab.fill({"Hours for which the old secret still works": "24"})
    tab.confirm("Rotate key")
    second = {"key": tab.take_secret()}
    assert [node.chat(key).status_code for key in (first, second)] == [200, 200]
    tab.press("Revoke")
    tab.confirm("Revoke key")
    expect(state).to_have_text("revoked")
    expect(tab.main().get_by_role("button")).to_have_count(0)
    assert code(node.chat(second)) == "invalid_api_key"

    tab.go("tenants?name=default")
    tab.press("New key")
    unfold(tab, "More settings")
    tab.fill({"SHA-256 of an existing secret": hashlib.sha256(b"sk-elsewhere").hexdigest()})
    tab.confirm("Create key")
    assert node.chat({"key": "sk-elsewhere"}).status_code == 200


def test_a_second_try_after_a_lost_answer_makes_no_second_key_or_adjustment(start_node):
    node, tab = start_node()
    tab.go("tenants?name=default")
    tab.press("New key")
    tab.fill({"Name": "laptop"})
    lose_the_next_answer(tab, "**/v1/keys")
    tab.press("Create key")
    expect(alert(tab)).to_contain_text("may or may not have been done")
    tab.confirm("Create key")
    assert node.chat({"key": tab.take_secret()}).status_code == 200
    assert node.get("keys?search=laptop")["total"] == 1

    tab.press("Adjust")
    tab.fill({"Kind": "credit", "Cost, USD": "1,50", "Reason": "Outage"})
    lose_the_next_answer(tab, "**/v1/adjustments")
    tab.expected_failures.append("409")
    for outcome in ("may or may not", "was not added again"):
        tab.press("Add adjustment")
        expect(alert(tab)).to_contain_text(outcome)
    tab.confirm("Cancel")
    tab.follow("Adjustments")
    tab.row("Outage").get_by_role("button", name="Undo").click()
    tab.confirm("Add adjustment")
    assert [each["cost"] for each in node.get("adjustments")["data"]] == ["1.50", "-1.50"]


def test_a_slow_change_cannot_seem_cancelled_and_its_failure_is_shown(start_node):
    node, tab = start_node()
    key, held = node.new_key("acme"), []
    tab.go(f"keys?id={key['id']}")
    tab.page.route(f"**/v1/keys/{key['id']}", lambda route: held.append(route))
    tab.press("Revoke")
    tab.press("Revoke key")

    expect(tab.dialog().get_by_role("button", name="Cancel")).to_be_disabled()
    for press in ("Escape", "Escape", "Enter"):
        tab.page.keyboard.press(press)
    expect(tab.dialog()).to_contain_text("cannot be cancelled now")
    tab.expected_failures.append("503")
    (only,) = held
    only.fulfill(status=503, json={"error": {"message": "The store is away."}})
    expect(alert(tab)).to_have_text("The store is away.")
    tab.page.keyboard.press("Escape")
    expect(tab.dialog()).to_have_count(0)


def test_an_end_user_is_limited_disabled_and_erased(start_node):
    node, tab = start_node()
    key = node.new_key("acme")
    node.chat(key, user="ann/b@example.com")
    tab.expected_failures.append("404")
    tab.visit("End users")
    tab.follow("acme")
    tab.follow("ann/b@example.com")
    expect(tab.figure("Today")).to_have_text("0.045 USD")

    tab.press("Edit")
    tab.fill({"Limits": "own", "Requests a minute": "5"})
    tab.dialog().get_by_label("Disabled").check()
    tab.confirm("Save")
    expect(tab.figure("Requests a minute")).to_contain_text("5")
    assert code(node.chat(key, user="ann/b@example.com")) == "end_user_disabled"
    tab.follow("← End users")
    tab.press("New end user")
    tab.fill({"Name": "ann/b@example.com"})
    tab.press("Save")
    expect(alert(tab)).to_contain_text("someone who has settings")
    tab.fill({"Name": "newcomer", "Limits": "own", "Requests at once": "2"})
    tab.confirm("Save")
    assert node.get("tenants/acme/end-users/newcomer")["limits"] == {"concurrency": 2}

    tab.go("end-users?tenant=acme&id=ann/b@example.com")
    tab.press("Erase")
    tab.fill({"The name": "ann/b@example.com"})
    tab.confirm("Erase end user")
    assert node.get("requests")["data"][0]["end_user"] == "(erased)"


def test_a_file_is_applied_only_after_its_changes_are_shown(start_node, tmp_path):
    node, tab = start_node()
    file = tmp_path / "tenants.toml"
    tab.visit("Tenants")
    tab.expected_failures.append("400")
    tab.press("Apply a file")
    tab.dialog().get_by_label("Also delete").check()
    for weight in ('"heavy"', "2"):
        file.write_text(f'[[tenants]]\r\nname = "café"\r\nweight = {weight}\r\n', "utf-16")
        tab.dialog().get_by_label("File", exact=True).set_input_files([])
        tab.dialog().get_by_label("File", exact=True).set_input_files(file)
        tab.press("Show the changes")
        expect(tab.dialog()).to_contain_text("create tenant" if weight == "2" else "line 3")
    expect(tab.dialog()).to_contain_text("cannot be undone")
    assert [tenant["name"] for tenant in node.get("tenants")["data"]] == ["default"]
    tab.confirm("Apply")
    expect(tab.card("Usage and budgets").get_by_role("link")).to_have_text(["café"])


def test_a_month_is_previewed_closed_read_and_downloaded(start_node):
    node, tab = start_node()
    node.new_key("acme")
    tab.visit("Statements")
    tab.press("Close a month")
    month = tab.dialog().get_by_label("Month", exact=True).input_value()
    charge = {"tenant": "acme", "cost": "41.505", "reason": "x", "at": f"{month}-15"}
    node.admin("POST", "adjustments", charge).raise_for_status()
    tab.confirm("Preview")
    expect(tab.dialog()).to_contain_text(re.compile(r"Total41\.5[01] USD"))
    assert node.get("statements")["data"] == []

    tab.confirm("Close month")

    tab.follow("acme")
    expect(tab.row("adjustment")).to_contain_text("41.505 USD")
    assert "41.505" in tab.download("Download CSV")


def test_prices_say_where_they_came_from_and_an_update_shows_its_changes(start_node, tmp_path):
    def publish(rate):
        entry = {"mode": "chat", "input_cost_per_token": rate, "output_cost_per_token": 1e-5}
        (tmp_path / "prices.json").write_text(json.dumps({"big": entry}))

    publish(2.5e-6)
    more = f"""
        [[models]]
        name = "listed"
        upstreams = ["engine"]
        catalog_model = "big"
        [catalog]
        source = "{tmp_path / "prices.json"}"
    """
    _, tab = start_node(model=more)
    tab.visit("Prices")
    expect(tab.row("chat")).to_contain_text("The configuration")
    expect(tab.row("listed")).to_contain_text(re.compile(r"The catalogue.*2\.50 USD"))

    publish(3e-6)
    tab.press("Update the catalogue")
    tab.confirm("Show the changes")
    expect(tab.dialog()).to_contain_text("2.5 → 3")
    tab.confirm("Update prices")
    expect(tab.row("listed")).to_contain_text("3.00 USD")
    tab.follow("Past changes")
    expect(tab.row("listed").first).to_contain_text("2.5 → 3")


def test_an_engine_is_drained_and_resumed_and_a_bad_reload_says_why(start_node):
    node, tab = start_node()
    key = node.new_key("acme")
    tab.visit("Engines")
    tab.press("Drain engine")
    expect(tab.dialog()).to_contain_text("No other engine is in service for chat")
    tab.confirm("Drain")
    expect(tab.card("engine")).to_contain_text(re.compile(r"Drained since [\d:]+, by dashboard"))
    assert code(node.chat(key)) == "no_upstream_available"
    for page in ("Overview", "Engines"):
        tab.visit(page)
        expect(tab.main()).to_contain_text("No engine is in service for chat")
    tab.press("Resume engine")
    tab.confirm("Resume")
    expect(tab.card("Models").locator(".badge")).to_have_text("in service")

    config = node.config_file.read_text()
    node.config_file.write_text(f"{config}\nnonsense = 1")
    tab.expected_failures.append("409")
    tab.press("Reload the configuration")
    tab.press("Reload")
    expect(alert(tab)).to_contain_text("nonsense")
    node.config_file.write_text(f'{config}\n[[models]]\nname = "more"\nupstreams = ["engine"]')
    tab.confirm("Reload")
    expect(tab.page.locator("#toasts")).to_have_text("Reloaded: 1 engine and 2 models.")


def test_a_tenant_and_its_key_are_made_used_and_revoked_by_keyboard_alone(start_node):
    node, tab = start_node()
    keyboard = tab.page.keyboard

    def move_to(name, key="Tab"):
        text = "() => (document.activeElement.labels?.[0] ?? document.activeElement).textContent"
        for _ in range(80):
            if tab.page.evaluate(text).strip() == name:
                return
            keyboard.press(key)
        pytest.fail(f"The keyboard never reached {name!r}.")

    def activate(name, key="Tab"):
        expect(tab.page.get_by_text(name, exact=True).first).to_be_visible()
        move_to(name, key)
        keyboard.press("Enter")

    activate("Tenants")
    activate("New tenant")
    keyboard.type("acme")
    activate("Add a budget")
    keyboard.type("12,50")
    for key in ("Tab", "ArrowDown", "Tab", "Home"):
        keyboard.press(key)
    activate("Create tenant")
    expect(tab.page.locator(".budget")).to_contain_text(re.compile("of 12.50 USD.*Daily"))
    activate("New key")
    keyboard.type("laptop\n")
    expect(tab.page.locator(".secret")).to_be_visible()
    activate("Done")
    expect(tab.page.get_by_role("button", name="New key")).to_be_focused()
    activate("laptop")
    activate("Try it in the playground")
    expect(tab.card("Chat")).to_be_visible()
    move_to("Message")
    keyboard.type("Hello\n")
    expect(tab.figure("Tokens")).to_have_text("5 + 20")
    activate("Keys", "Shift+Tab")
    activate("laptop")
    activate("Revoke")
    activate("Revoke key")
    expect(tab.page.locator("h1 .badge")).to_have_text("revoked")
    assert node.get("keys?search=laptop")["data"][0]["revoked_at"]


def test_every_operation_of_the_admin_api_has_a_place(start_node):
    _, tab = start_node()
    tab.visit("System")
    paths = json.loads(tab.download("OpenAPI document"))["paths"]
    documented = {
        operation["operationId"]: f"{method.upper()} {path}"
        for path, methods in paths.items()
        for method, operation in methods.items()
    }
    called = tab.page.evaluate(
        "async () => (await import('./dashboard/lib/operations.js')).OPERATIONS"
    )
    del called["openapi"]
    # Each of these gives a part of what a list or a status gives, which a page does show.
    covered = {
        *("tenants_quota", "people_quota", "keys_quota"),
        *("adjustments_read", "upstreams_read", "requests_feed"),
    }
    assert called == {name: route for name, route in documented.items() if name not in covered}
    sources = [path.read_text() for path in DASHBOARD.rglob("*.js")]
    assert [name for name in called if not any(f'"{name}"' in text for text in sources)] == []
