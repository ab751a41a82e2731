"""Opens a page, and fails on any console error, outside request or sideways scrolling."""

from contextlib import contextmanager

import pytest

WIDTHS = pytest.mark.parametrize("width", [375, 1280])
SCHEMES = pytest.mark.parametrize("scheme", ["light", "dark"])


@contextmanager
def opened(browser, path, width, scheme=None):
    page, faults = browser.new_page(), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(color_scheme=scheme)
    page.goto(path.as_uri())
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= width and page.locator("img").count() == 0
    assert faults == []
    if scheme:
        colours = page.evaluate(
            "(({backgroundColor: a, color: b}) => [a, b])(getComputedStyle(document.documentElement))"
        )
        paper, ink = (int(colour.removeprefix("rgb(").split(",")[0]) for colour in colours)
        assert (ink - paper if scheme == "dark" else paper - ink) > 180
