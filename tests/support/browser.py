"""Opens a page, and fails on any console error, outside request or sideways scrolling."""

from contextlib import contextmanager

import pytest

WIDTHS = pytest.mark.parametrize("width", [375, 1280])


@contextmanager
def opened(browser, path, width):
    page, faults = browser.new_page(), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(path.as_uri())
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= width and page.locator("img").count() == 0
    assert faults == []
