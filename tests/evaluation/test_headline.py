"""The answer that opens a report, in simulated experiments."""

import numpy as np
import pytest

from diffattn.evaluation.advice import advise
from diffattn.evaluation.tables import score_table
from tests.support.results import made_up

# Between seeds, docs/findings.md has about 1.6 points on questions, and up to 0.02 nats in the loss.
SPREAD = {"qa.f1": 0.016, "held_out.loss": 0.02}
SPREAD |= {
    "test.choice": 0.016,
    "test.preference": 0.016,
    "test.rare": 0.002,
    "test.skewed": 0.02,
    "lm_eval.acc": 0.016,
}


def experiment(rng, key, seeds, variants=("split",), gain=0.0, units=500, spread=None):
    """Examples differ in how hard they are, and each seed of each arm is lucky or not on all of them."""
    ease = rng.uniform(0.15, 0.65, units)

    def scores(shift):
        shift += rng.normal(0, SPREAD[key] if spread is None else spread)
        if key == "test.rare":  # a user's function that is nearly always 0
            return (rng.random(units) < ease / 8 + shift).astype(float).tolist()
        if key == "test.skewed":  # one on a scale of its own, with a long tail
            return (100 * (ease + shift) * rng.lognormal(0, 0.7, units)).tolist()
        if key != "held_out.loss":
            return (rng.random(units) < ease + shift).astype(float).tolist()
        return (3 - ease - shift + rng.normal(0, 0.05, units)).tolist()

    arms = {name: [{key: scores(gain)} for _ in range(seeds)] for name in variants}
    arms["control"] = [{key: scores(0)} for _ in range(seeds)]
    return made_up({"source": [{key: scores(-0.1)}]} | arms)


def answer(results):
    return advise(results, {}).answer


def share_of(openings, runs, *arguments, **options):
    rng = np.random.default_rng(0)
    return np.mean([answer(experiment(rng, *arguments, **options)).startswith(openings) for _ in range(runs)])


@pytest.mark.parametrize("key", SPREAD)
@pytest.mark.parametrize("variants", [("split",), pytest.param(("split", "grouped", "v2"), marks=pytest.mark.sweep)])
@pytest.mark.parametrize("seeds", [3, *(pytest.param(n, marks=pytest.mark.sweep) for n in (1, 2, 5))])
def test_without_a_true_difference_it_claims_one_in_at_most_one_run_in_twenty(key, seeds, variants):
    """Where the seeds outweigh the examples, the rate is all but 5%. 400 runs measure that to within a point."""
    assert share_of(("Yes.", "No."), 400, key, seeds, variants, units=150) <= (0.05 if seeds < 5 else 0.065)


@pytest.mark.parametrize("key", [key for key in SPREAD if key != "held_out.loss"])
def test_nor_does_one_seed_lean_to_a_side_more_often_if_the_models_are_equal(key):
    assert share_of("Perhaps", 400, key, 1, units=60, spread=0) <= 0.065


def test_an_interval_over_the_examples_alone_would_claim_far_more():
    assert share_of("Perhaps", 100, "held_out.loss", 1) > 0.5


@pytest.mark.parametrize("key", SPREAD)
def test_it_finds_a_planted_difference(key):
    assert share_of("Yes.", 50, key, 3, gain=0.15) > 0.8
    assert share_of("No.", 50, key, 3, gain=-0.15) > 0.8


def test_one_seed_is_said_to_be_one():
    for gain in (0, 0.3):
        assert "a second could reverse it" in answer(experiment(np.random.default_rng(0), "qa.f1", 1, gain=gain))


def test_a_tie_takes_a_narrow_interval():
    wide = experiment(np.random.default_rng(0), "qa.f1", 1, units=25, spread=0)
    assert answer(wide).startswith("This run cannot tell") and "questions in place of 25" in answer(wide)
    assert share_of("Not measurably", 20, "qa.f1", 1, units=3000, spread=0) > 0.8
    assert " seeds" in answer(experiment(np.random.default_rng(0), "held_out.loss", 2))


def test_the_users_questions_decide_and_packaged_text_does_not():
    def arm(right, text):
        return [{"qa.f1": [1.0] * right + [0.0] * (100 - right), "perplexity.loss": [text] * 99}]

    results = made_up({"source": arm(10, 3), "retrofit": arm(80, 4), "control": arm(40, 3)})
    assert answer(results).startswith("Perhaps. The retrofit has an F1 of 80.0% and the control 40.0%. That")
    assert "Perhaps worse in forgetting (loss on packaged text)" in results.findings[0].verdict
    assert advise(results, {}).also[0].startswith("The retrofit forgot more general text than the control: a loss of 4")
    assert "against 3.0000, where the control has 3.0000" in advise(results, {}).also[1]
    assert score_table(results)[2][2:4] == ["+40.0 points [+29.2, +49.2]", "perhaps better"]
