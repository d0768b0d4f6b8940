"""Headless Chromium, on a gateway's dashboard."""

import contextlib
import os
from collections.abc import Iterator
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
        expect(self.heading("Overview")).to_be_visible()

    def visit(self, name: str) -> None:
        self.page.get_by_role("navigation").get_by_role("link", name=name).click()
        expect(self.heading(name)).to_be_visible()

    def press(self, label: str) -> None:
        self.page.get_by_role("button", name=label, exact=True).click()

    def heading(self, text: str) -> Locator:
        return self.page.get_by_role("heading", name=text, exact=True)

    def card(self, title: str) -> Locator:
        return self.page.get_by_role("region", name=title, exact=True)

    def figure(self, label: str) -> Locator:
        """The value of the first tile or row that has this label."""
        return self.page.locator(f'dt:text-is("{label}") + dd').first
