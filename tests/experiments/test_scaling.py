"""What is claimed from several seeds and sizes."""

import numpy as np
import pytest

from diffattn.experiments.pretrain.results import assemble
from diffattn.experiments.pretrain.scaling import over_seeds, size_ratio

SIZES = np.array([1e6, 3e6, 1e7])


def losses(worth, noise, rng, exponent=-0.08, seeds=3):
    return 9 * (worth * SIZES[:, None]) ** exponent * np.exp(noise * rng.standard_normal((3, seeds)))


def results(ours, plain):
    return assemble(
        [
            {"size": f"s{n}", "arm": name, "parameters": int(size)}
            | {"runs": [{"seed": s, "test_loss": x, "test_accuracy": 0.5} for s, x in enumerate(side[n]) if x > 0]}
            for n, size in enumerate(SIZES)
            for name, side in (("v2", ours), ("control", plain))
        ]
    )


def test_the_interval_over_seeds_is_students():
    assert over_seeds([1, 2, 3])["interval"] == pytest.approx([2 - 2.4841, 2 + 2.4841], abs=1e-3)
    assert over_seeds([1])["interval"] is None


@pytest.mark.parametrize("worth", [1, 11 / 6.8, 0.7])
def test_the_interval_holds_the_true_ratio_nineteen_times_in_twenty(worth):
    rng = np.random.default_rng(0)
    found = [size_ratio(SIZES, losses(worth, 0.004, rng), SIZES, losses(1, 0.004, rng)) for _ in range(600)]
    assert 0.92 < np.mean([one["interval"][0] < worth < one["interval"][1] for one in found]) < 0.98
    assert np.median([one["ratio"] for one in found]) == pytest.approx(worth, rel=0.01)


@pytest.mark.parametrize(
    ("worth", "changes", "outcome", "words"),
    [
        (1.6, {}, "better", "plain attention needs 1.60 times as many"),
        (0.5, {}, "worse", "needs 0.50 times"),
        (30, {}, "better", "outside those that were trained"),
        (1, {}, "no measurable difference", "cannot tell that from 1"),
        (1.6, {"seeds": 1}, "one seed", "cannot tell what size v2 is worth: that takes at least two seeds"),
        (1.6, {"exponent": 0}, "no measurable difference", "does not clearly fall"),
    ],
)
def test_the_verdicts(worth, changes, outcome, words):
    rng = np.random.default_rng(1)
    found = results(losses(worth, 1e-4, rng, **changes), losses(1, 1e-4, rng, **changes))
    assert {comparison["outcome"] for comparison in found["comparisons"]} == {outcome}
    assert words in found["scaling"][0]["verdict"]


def test_differences_are_paired_by_seed_even_if_one_diverged():
    plain = np.array([[3.0, 5.0, 4.0]] * 3) - np.arange(3)[:, None] / 10
    ours = plain - [0.100, 0.101, 0.102]
    ours[0, 1] = -1  # it has no such run
    first = results(ours, plain)["comparisons"][0]
    assert first["test_loss"]["mean"] == pytest.approx(-0.101) and first["outcome"] == "better"
