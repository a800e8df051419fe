"""Finds a Chromium for Playwright to drive."""

import os
import shutil
from pathlib import Path

NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
HOW_TO_GET_ONE = (
    "No Chromium was found. Run `python -m playwright install chromium`, or install your system's "
    "package, or set CHROMIUM to the browser's path."
)


def find_chromium(playwright):
    """The path in $CHROMIUM, else one on the PATH, else Playwright's own; None with neither."""
    own = playwright.chromium.executable_path
    on_path = next(filter(None, map(shutil.which, NAMES)), None)
    return os.environ.get("CHROMIUM") or on_path or (own if Path(own).exists() else None)
