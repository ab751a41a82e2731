"""A verdict, its interval and its counts agree."""

import math
import random

import pytest

from diffattn.evaluation.comparison import TIE, TOO_FEW, compare, fewest_units, t_quantile
from diffattn.evaluation.settings import Measure

SHARE, LOSS = Measure("share", 1), Measure("loss", -1, ".4f")
DIFFERENT = ("better", "worse", "higher", "lower")


def test_paired_intervals():
    assert [t_quantile(0.95, n) for n in (1, 5, 30)] == pytest.approx([12.706, 2.571, 2.042], abs=2e-3)
    baseline = [10.0 * n for n in range(6)]
    higher = [value + gain for value, gain in zip(baseline, (1, 2, 3, 1, 2, 3), strict=True)]
    found = compare(higher, baseline, LOSS, 0.95)
    assert (found["verdict"], found["interval"]) == ("worse", pytest.approx([1.061, 2.939], abs=1e-3))
    assert compare(baseline, higher, LOSS, 0.95)["verdict"] == "better"
    assert compare(higher, baseline, Measure("diagnostic", style=".1f"), 0.95)["verdict"] == "higher"
    assert compare([1 + 1e-6] * 99, [1] * 99, LOSS, 0.95)["verdict"] == TIE  # rounding
    assert compare([math.nan] * 9, [0] * 9, LOSS, 0.95)["verdict"] == "worse"


def test_too_few_samples_are_no_tie():
    found = compare([0.05, 0.04, 0.06, 0.05], [1.3, 1.4, 1.2, 1.42], LOSS, 0.95)
    assert (found["verdict"], found["interval"], found["needed"]) == (TOO_FEW, None, 6)
    assert compare([1] * 5 + [0] * 5, [0] * 9 + [1], SHARE, 0.95)["verdict"] == TOO_FEW  # 50% against 10%
    assert compare([1] * 5 + [0] * 95, [0] * 99 + [1], SHARE, 0.95)["verdict"] == TOO_FEW  # 5% against 1%
    assert compare([1] * 5 + [0] * 495, [0] * 499 + [1], SHARE, 0.95)["verdict"] == TIE


@pytest.mark.parametrize("measures", range(1, 10))
def test_the_number_that_is_said_to_do_does(measures):
    units = fewest_units(level := 1 - 0.05 / measures)
    for count, verdict in ((units, "better"), (units - 1, TOO_FEW)):
        assert compare([1] * count, [0] * count, SHARE, level)["verdict"] == verdict
        assert compare([0.1] * count, [2] * count, LOSS, level)["verdict"] == verdict


@pytest.mark.parametrize(("wins", "losses", "ties"), [(1, 0, 11), (3, 1, 8), (1, 1, 10), (0, 0, 12), (2, 0, 2)])
def test_the_estimate_is_where_the_rule_first_gives_a_verdict(wins, losses, ties):
    ours, theirs = [1] * wins + [0] * (losses + ties), [0] * wins + [1] * losses + [0] * ties
    copies = next(n for n in range(1, 999) if compare(ours * n, theirs * n, SHARE, 0.95)["verdict"] != TOO_FEW)
    assert (copies - 1) * len(ours) < compare(ours, theirs, SHARE, 0.95)["needed"] <= copies * len(ours)


def test_a_tie_on_a_users_own_scale_is_relative():
    own, rng = Measure("own", 1, ".4g", has_own_scale=True), random.Random(0)
    ours, theirs = ([500 + rng.gauss(0, 9) for _ in range(50)] for _ in "ab")
    assert (compare(ours, theirs, own, 0.95)["verdict"], compare(ours, theirs, LOSS, 0.95)["verdict"]) == (TIE, TOO_FEW)


def test_verdict_interval_and_counts_agree_on_random_scores():
    rng, seen = random.Random(0), set()
    for _ in range(3000):
        measure, level = rng.choice([SHARE, LOSS, Measure("diagnostic")]), rng.choice([0.95, 0.994])
        units, rates = rng.choice([1, 2, 4, 6, 9, 12, 40]), [rng.choice([0, 0.1, 0.5, 0.9, 1]) for _ in range(2)]
        size = rng.choice([lambda: 1, rng.random])
        found = compare(*([size() * (rng.random() < rate) for _ in range(units)] for rate in rates), measure, level)
        low, high = found["interval"] or (-1, 1)
        assert (found["verdict"] in DIFFERENT) == (low > 0 or high < 0)
        assert low <= found["difference"] <= high
        assert measure is LOSS or -1 <= low < high <= 1
        assert found["verdict"] not in DIFFERENT or found["differing"] >= 6
        assert found["verdict"] != TIE or found["interval"]
        assert (found["verdict"] == TOO_FEW) == (found.get("needed", 0) > units)
        seen.add(found["verdict"])
    assert seen == {TIE, TOO_FEW, *DIFFERENT}


@pytest.mark.parametrize(("rate", "other"), [(0.4, 0.4), (0.95, 0.85), (0.1, 0.0)])
def test_the_interval_of_a_share_holds_the_truth_as_often_as_it_claims(rate, other):
    rng = random.Random(0)
    trials = [[[float(rng.random() < p) for _ in range(24)] for p in (rate, other)] for _ in range(400)]
    intervals = [compare(*pair, SHARE, 0.95)["interval"] or (-1, 1) for pair in trials]
    assert sum(low <= rate - other <= high for low, high in intervals) / 400 > 0.93
