"""The opening of the report in a browser, for each kind of verdict."""

import re

import numpy as np
import pytest

from diffattn.evaluation.advice import advise
from diffattn.evaluation.report import render_report
from tests.support.browser import opened
from tests.support.results import made_up

pytestmark = pytest.mark.slow


def results_with(gain, seeds, rows):
    rng = np.random.default_rng(0)

    def arm(right, text, seeds):
        return [
            {"test.choice": (rng.random(rows) < right).astype(float).tolist(), "perplexity.loss": [text] * 20}
            for _ in range(seeds)
        ]

    return made_up({"source": arm(0.1, 3, 1), "retrofit": arm(0.5 + gain, 3.5, seeds), "control": arm(0.5, 3.2, seeds)})


@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize(
    ("run", "opening", "cell"),
    [
        ((0.3, 3, 400), "Yes.", "better"),
        ((-0.3, 3, 400), "No.", "worse"),
        ((0.3, 1, 400), "Perhaps.", "perhaps better"),
        ((-0.3, 1, 400), "Perhaps not.", "perhaps worse"),
        ((0, 3, 9000), "Not measurably.", "no measurable difference"),
        ((0, 2, 20), "This run cannot tell.", "too few samples to tell"),
    ],
)
def test_the_table_and_the_sentence_agree_and_nothing_is_clipped(browser, tmp_path, width, run, opening, cell):
    results = results_with(*run)
    (tmp_path / "report.html").write_text(render_report(results, advise(results, {}), False), "utf-8")
    with opened(browser, tmp_path / "report.html", width) as page:
        means = (f"{results.means[name]['test.choice']:.1%}" for name in ("retrofit", "control"))
        said = page.locator(".plain").inner_text()
        assert said.startswith("{} The retrofit answers {} rightly and the control {}.".format(opening, *means))
        assert not re.search(r"minus|within 0\b", said)
        verdict = page.locator("#scores tr", has_text="retrofit").locator("[data-heading=verdict]")
        assert verdict.inner_text() == cell and "points [" in page.locator("#scores").inner_text()
        assert page.locator("#scores .scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
        assert "forgot more general text than the control" in page.locator(".verdict").inner_text()
        assert f"accuracy, on {run[2]:,} rows (test.csv), because it is made up" in page.locator("#setup").inner_text()
