"""What is claimed from several seeds and sizes."""

import numpy as np
import pytest

from diffattn.evaluation.results import Cost, Results
from diffattn.evaluation.scaling import scaling_of, size_ratio
from diffattn.evaluation.settings import Outcome
from diffattn.runs.plan import Arm, Comparison, Plan

SIZES = np.array([1e6, 3e6, 1e7])


def losses(worth, noise, rng, exponent=-0.08, seeds=3):
    return 9 * (worth * SIZES[:, None]) ** exponent * np.exp(noise * rng.standard_normal((3, seeds)))


def scaling(ours, plain):
    """A loss below zero stands for a run that diverged."""
    arms, pairs, seeds, outcomes, costs = [], [], {}, {}, {}
    for n, size in enumerate(SIZES):
        pairs.append(Comparison(f"{n}-v2", f"{n}-control", decides=True))
        for kind, role, side in (("v2", "retrofit", ours), ("control", "control", plain)):
            arms.append(Arm(name := f"{n}-{kind}", role, [], kind, size=str(n)))
            costs[name] = Cost(int(size), 0, 0, None, 0, 0)
            seeds[name] = {str(seed): f"{name}{seed}" for seed, loss in enumerate(side[n]) if loss > 0}
            outcomes |= {f"{name}{seed}": {"held_out": Outcome({"loss": [loss]})} for seed, loss in enumerate(side[n])}
    return scaling_of(Results(Plan("pretrain", arms, [], pairs), {}, seeds, outcomes, {}, costs=costs))[0]


@pytest.mark.parametrize("worth", [1, 11 / 6.8, 0.7])
def test_the_interval_holds_the_true_ratio_nineteen_times_in_twenty(worth):
    rng = np.random.default_rng(0)
    found = [size_ratio(SIZES, losses(worth, 0.004, rng), SIZES, losses(1, 0.004, rng)) for _ in range(600)]
    assert 0.92 < np.mean([one["interval"][0] < worth < one["interval"][1] for one in found]) < 0.98
    assert np.median([one["ratio"] for one in found]) == pytest.approx(worth, rel=0.01)


@pytest.mark.parametrize(
    ("worth", "changes", "words"),
    [
        (1.6, {}, "plain attention needs 1.60 times as many"),
        (0.5, {}, "needs 0.50 times"),
        (30, {}, "outside those that were trained"),
        (1, {}, "cannot tell that from 1"),
        (1.6, {"seeds": 1}, "cannot tell what size v2 is worth: that takes at least two seeds"),
        (1.6, {"exponent": 0}, "does not clearly fall"),
    ],
)
def test_the_verdicts(worth, changes, words):
    rng = np.random.default_rng(1)
    assert words in scaling(losses(worth, 1e-4, rng, **changes), losses(1, 1e-4, rng, **changes)).verdict


def test_a_seed_that_diverged_at_one_size_is_left_out_at_all():
    rng = np.random.default_rng(1)
    ours, plain = losses(1.6, 1e-4, rng), losses(1, 1e-4, rng)
    ours[0, 1], ours[1, 1] = -1, 99
    assert scaling(ours, plain).ratio == pytest.approx(1.6, abs=0.02)
