"""The Layer Stats tab, as a user of a real TensorBoard meets it."""

import atexit
import csv
import functools
import io
import json
import os
import shutil
import tempfile
import urllib.parse
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.chromium import HOW_TO_GET_ONE, find_chromium
from tests.plugin.server import eventually

PATIENCE_MS = 60_000
NO_FIREFOX = "No Firefox was found. Install your system's package, or set FIREFOX to its path."


@functools.cache
def _playwright():
    """A process can run only one."""
    playwright = sync_playwright().start()
    atexit.register(playwright.stop)
    expect.set_options(timeout=PATIENCE_MS)
    return playwright


@functools.cache
def _firefox_downloads():
    return tempfile.TemporaryDirectory()


def _missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="module")
def firefox():
    """An ordinary Firefox, driven over WebDriver BiDi, and not Playwright's patched one."""
    path = os.environ.get("FIREFOX") or shutil.which("firefox-esr") or shutil.which("firefox")
    if not path:
        _missing(NO_FIREFOX)
    launched = _playwright().firefox.launch(
        channel="moz-firefox", executable_path=path, downloads_path=_firefox_downloads().name
    )
    yield launched
    launched.close()


@pytest.fixture(scope="session")
def browser():
    path = find_chromium(_playwright())
    if not path:
        _missing(HOW_TO_GET_ONE)
    chromium = _playwright().chromium.launch(executable_path=path)
    yield chromium
    chromium.close()


def _saved_by_firefox(button):
    """Playwright does not hear of its downloads. A file stays empty until all of it is there."""
    folder = Path(_firefox_downloads().name)

    def saved():
        return {path for kind in ("csv", "svg") for path in folder.glob(f"*.{kind}")}

    earlier = saved()
    button.click()
    return eventually(lambda: "".join(path.read_text("utf-8") for path in saved() - earlier))


class Tab:
    def __init__(self, browser, server):
        self.server = server
        self.errors = []
        self.page = browser.new_page(viewport={"width": 1400, "height": 1000})
        self.page.set_default_timeout(PATIENCE_MS)
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", self._listen)
        self.page.on("request", self._watch)
        self.frame = self.page.frame_locator("iframe")
        self.page.goto(f"{server.url}#layerstats")
        self.settle()

    def _listen(self, message):
        # Under a path prefix, TensorBoard's own page looks for its fonts in the wrong place.
        font = urllib.parse.urlsplit(message.location["url"]).path.startswith("/font-roboto/")
        if message.type == "error" and not font:
            self.errors.append(f"{message.text} {message.location['url']}")

    def _watch(self, request):
        origin = urllib.parse.urljoin(self.server.url, "/")
        if not request.url.startswith((origin, "data:", "blob:")):
            self.errors.append(f"asked for {request.url}")

    def open(self, **state):
        """Starts the tab afresh from this state, which is quicker than reloading TensorBoard."""
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in state.items()}
        pairs = [f"&p.layerstats.{k}={urllib.parse.quote(v, safe='')}" for k, v in texts.items()]
        self.page.mouse.move(0, 0)
        self.page.evaluate(
            """async (hash) => {
              const frame = document.querySelector("iframe");
              const show = (src) => new Promise((onload) => Object.assign(frame, { onload, src }));
              const src = frame.src;
              await show("about:blank");
              location.hash = hash;
              await show(src);
            }""",
            "".join(["layerstats", *pairs]),
        )
        return self.settle()

    def settle(self):
        self.frame.locator(".app, .page").first.wait_for()
        expect(self.frame.locator(".spinner, .panel-area:empty")).to_have_count(0)
        return self

    def reload(self):
        """Presses TensorBoard's own button."""
        self.page.locator("app-header-reload button").click()

    def role(self, role, name):
        return self.frame.get_by_role(role, name=name, exact=True)

    def card(self, title):
        return self.role("region", title)

    def view(self, name):
        self.role("tab", name).click()
        return self.settle()

    @property
    def slider(self):
        return self.role("slider", "Time")

    def expect_time(self, time):
        expect(self.slider).to_have_attribute("aria-valuenow", str(time))

    def lines(self, title):
        return self.card(title).locator(".plot [aria-label=line] > .mark")

    def ticks(self, title, axis):
        return self.card(title).locator(f"[aria-label='{axis}-axis tick label'] text")

    def point(self, title, x, y):
        """Moves the pointer to shares of the width and height of a card's first panel."""
        panel = self.card(title).locator(".overlay").first
        panel.scroll_into_view_if_needed()
        box = panel.bounding_box()
        self.page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])

    def drag(self, title, start, end):
        self.point(title, *start)
        self.page.mouse.down()
        self.point(title, *end)
        self.page.mouse.up()

    def download(self, title, kind):
        button = self.role("button", f"Download {title} as {kind}")
        if self.page.context.browser.browser_type.name == "firefox":
            return _saved_by_firefox(button)
        with self.page.expect_download() as download:
            button.click()
        return Path(download.value.path()).read_text("utf-8")

    def table(self, title):
        return list(csv.DictReader(io.StringIO(self.download(title, "CSV"))))
