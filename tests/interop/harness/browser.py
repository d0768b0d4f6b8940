"""Headless Chromium, on a gateway's dashboard."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, ConsoleMessage, Locator, expect, sync_playwright

from harness.process import PATIENCE_S

NO_CALLS_HOME = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]

VISIBLE_FIELDS = ":is(input, select, textarea):visible"
AXE = Path(__file__).parents[1] / "node_modules/axe-core/axe.min.js"
RUN_AXE = """async () => (await axe.run({ preload: false })).violations.map(
    ({ id, nodes }) => `${id}: ${nodes[0].html} ${nodes[0].failureSummary}`)"""
FIND_OVERFLOWS = """() => {
    const isOut = (box) => box.width > 1 && (box.left < 0 || box.right > innerWidth + 0.5);
    const all = document.querySelectorAll("main, dialog, td, button, a, input, select, dd, p");
    const found = [...all].filter((each) => isOut(each.getBoundingClientRect()));
    return found.map((each) => each.outerHTML.slice(0, 200));
}"""


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        program = os.environ["TACHO_CHROMIUM"]
        with playwright.chromium.launch(executable_path=program, args=NO_CALLS_HOME) as browser:
            yield browser


class Dashboard:
    """A tab that notes whatever a page must never do."""

    def __init__(self, browser: Browser, admin_url: str, **options: Any) -> None:
        self.url = f"{admin_url}/"
        self.page = browser.new_page(**options)
        self.page.set_default_timeout(PATIENCE_S * 1000)
        self.faults: list[str] = []
        # The browser logs every failed call, so a test names those that it brings about.
        self.expected_failures: list[str] = []
        self.expected_origins = [self.url]
        self.page.on("console", self._note_message)
        self.page.on("pageerror", lambda error: self.faults.append(f"thrown: {error}"))
        self.page.on("request", lambda request: self._note_request(request.url))

    def _note_message(self, message: ConsoleMessage) -> None:
        is_failed_call = message.text.startswith("Failed to load resource")
        is_expected = is_failed_call and any(it in message.text for it in self.expected_failures)
        if message.type in ("error", "warning") and not is_expected:
            self.faults.append(f"logged: {message.text} at {message.location['url']}")

    def _note_request(self, url: str) -> None:
        if not url.startswith(tuple(self.expected_origins)):
            self.faults.append(f"another origin: {url}")

    def sign_in(self, token: str) -> None:
        self.page.goto(f"{self.url}#token={token}")
        self.settle()

    def sign_in_as(self, login: str, issuer: str) -> None:
        """At the provider of `node/provider.js`, which takes `NAME+GROUP` and any password."""
        self.expected_origins.append(f"{issuer}/")
        # The browser asks each site for an icon.
        self.expected_failures.append("404")
        self.page.goto(self.url)
        self.page.get_by_role("link", name="Use single sign-on").click()
        self.page.locator("[name=login]").fill(login)
        self.page.locator("[name=password]").fill("any")
        self.press("Sign-in")
        self.press("Continue")

    def settle(self) -> None:
        """Waits until every part of the page has had an answer."""
        self.page.wait_for_selector("main[aria-busy=false] h1")

    def go(self, view: str) -> None:
        """Opens a view as a pasted link does."""
        self.settle()
        follow = """(hash) => new Promise((resolve) => {
            if (location.hash === hash) resolve();
            addEventListener("hashchange", () => resolve(), { once: true });
            location.hash = hash;
        })"""
        self.page.evaluate(follow, f"#/{view}")
        self.settle()

    def pages(self) -> Locator:
        return self.page.get_by_role("navigation", name="Pages", exact=True).get_by_role("link")

    def visit(self, name: str) -> None:
        self.pages().get_by_text(name, exact=True).click()
        expect(self.page).to_have_title(f"{name} · Tacho")
        self.settle()

    def press(self, label: str) -> None:
        self.page.get_by_role("button", name=label, exact=True).click()

    def follow(self, text: str) -> None:
        self.page.get_by_role("main").get_by_role("link", name=text, exact=True).click()

    def dialog(self) -> Locator:
        return self.page.get_by_role("dialog")

    def fill(self, values: Mapping[str, str], within: Locator | None = None) -> None:
        """Fills fields by their labels, in the open dialog or else on the page."""
        scope = within or self.page.locator("dialog[open], main").last
        for label, value in values.items():
            control = scope.get_by_label(label, exact=True).and_(scope.locator(VISIBLE_FIELDS))
            if control.evaluate("(control) => control.tagName") == "SELECT":
                control.select_option(value)
            else:
                control.fill(value)
                control.blur()

    def confirm(self, label: str) -> None:
        """Presses a dialog's button, and waits until the dialog has gone."""
        dialog = self.dialog().element_handle()
        self.dialog().get_by_role("button", name=label, exact=True).click()
        dialog.wait_for_element_state("hidden")

    def take_secret(self) -> str:
        secret = self.page.locator(".secret").inner_text()
        self.confirm("Done")
        return secret

    def heading(self, text: str) -> Locator:
        return self.page.get_by_role("heading", name=text, exact=True)

    def card(self, title: str) -> Locator:
        return self.page.get_by_role("region", name=title, exact=True)

    def row(self, text: str) -> Locator:
        return self.page.locator("main tbody tr").filter(has_text=text)

    def main(self) -> Locator:
        return self.page.get_by_role("main")

    def figure(self, label: str) -> Locator:
        """The value of the first tile or row that has this label."""
        return self.page.locator(f'dt:text-is("{label}") + dd').first

    def remark(self, label: str) -> Locator:
        """The line below the value of the first tile that has this label."""
        return self.page.locator(f'dt:text-is("{label}") + dd + dd').first

    def phases(self, lane: str) -> list[tuple[str, float]]:
        """The bars of one lane of a timeline, each with its width in percent."""
        bars = self.card("Timeline").get_by_role("img", name=f"{lane}: ").locator("rect")
        expect(bars).not_to_have_count(0)
        read = "(all) => all.map((bar) => [bar.textContent, parseFloat(bar.getAttribute('width'))])"
        return [(text.rsplit(" ", 2)[0], width) for text, width in bars.evaluate_all(read)]

    def download(self, label: str) -> str:
        with self.page.expect_download() as started:
            self.press(label)
        return Path(started.value.path()).read_text()

    def accessibility_faults(self) -> list[str]:
        """What axe finds with all the rules that it has on by default."""
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(AXE.read_text())
        found: list[str] = self.page.evaluate(RUN_AXE)
        return found

    def overflows(self) -> list[str]:
        """What reaches past the sides of the window."""
        found: list[str] = self.page.evaluate(FIND_OVERFLOWS)
        return found
