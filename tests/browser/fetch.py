"""For `make test`: fetches Playwright's Chromium if there is no other, or says how to get one."""

import subprocess
import sys

from playwright.sync_api import sync_playwright

from tests.browser.chromium import HOW_TO_GET_ONE, find_chromium

if __name__ == "__main__":
    with sync_playwright() as playwright:
        found = find_chromium(playwright)
    if not found and subprocess.call([sys.executable, "-m", "playwright", "install", "chromium"]):
        print(f"{HOW_TO_GET_ONE} Until then, the browser tests are skipped.", file=sys.stderr)
