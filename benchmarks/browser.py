"""Opens a page in the system's Chromium, without a network."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@contextmanager
def chromium() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        # Playwright can miss a sandboxed frame that is moved to a process of its own.
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-site-isolation-trials"])
        yield browser.new_context(offline=True)
        browser.close()
