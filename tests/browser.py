"""Pages in a real Chromium."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def open_page():
    """It fails if the page opens a dialog, breaks its own policy, or asks another host."""
    program = os.environ.get("FEDEDAUTH_CHROMIUM") or shutil.which("chromium")
    assert program, "Install Chromium, or name a Chrome in FEDEDAUTH_CHROMIUM."
    faults, urls = [], []
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program, args=_QUIET).new_page()
        page.set_default_timeout(30_000)
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert not faults
    assert not [url for url in urls if not url.startswith(("file:", "data:", "http://127.0.0.1:"))]


def shown_images(page):
    """How many images there are, if all of them were decoded and nothing sticks out sideways."""
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert all(widths)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return len(widths)
