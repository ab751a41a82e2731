"""`evaluate` takes a model for a control only if it is told so, or if the records show it."""

import shutil
from itertools import permutations

import pytest

import diffattn
from diffattn.planning.evaluate import open_arms, resolve_evaluate
from diffattn.planning.resolved import Situation
from diffattn.runs.output import Output
from diffattn.runs.plan import Plan
from diffattn_settings.commands import Evaluate
from tests.support.processes import cli, cli_error
from tests.support.tiny import edit_weights

pytestmark = pytest.mark.slow

ROWS = [{"text": f"Crate {n} holds {n % 7} jars."} for n in range(40)]
TRAINING = {"data": ROWS, "max_steps": 1, "batch_size": 1, "held_out_examples": 0}
SCORING = {"tasks": "perplexity", "lengths": [16], "samples": 1, "ablation": False}


@pytest.fixture(scope="module")
def folder(zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("roles")
    source = shutil.copytree(zoo.smallest(), root / "base")
    other = shutil.copytree(source, root / "other-base")
    edit_weights(other, lambda tensors: [tensor.add_(0.01) for tensor in tensors.values()])
    diffattn.convert(source, root / "converted")
    for seed in (0, 1):
        diffattn.finetune(root / "converted", root / f"tuned{seed}", seed=seed, **TRAINING)
        diffattn.finetune(source, root / f"plain{seed}", seed=seed, match=root / "tuned0", **TRAINING)
    diffattn.finetune(source, root / "longer", **TRAINING | {"max_steps": 2})
    diffattn.finetune(source, root / "other-data", **TRAINING | {"data": ROWS[1:]})
    diffattn.finetune(source, root / "distilled", kl_weight=1, **TRAINING)
    diffattn.finetune(other, root / "other-source", **TRAINING)
    diffattn.export(root / "tuned0", root / "exported", to="stock")
    return root


@pytest.fixture
def plan_of(folder, out, monkeypatch):
    def resolve(models, **options):
        options = Evaluate(models, out, **SCORING, **options)
        situation = Situation(Output.at(out, False), out, Plan("evaluate", []))
        return resolve_evaluate(options, open_arms(options), situation).plan

    monkeypatch.chdir(folder)
    return resolve


def deciding(plan):
    return sorted((pair.arm, pair.against) for pair in plan.deciding), plan.has_control


@pytest.mark.parametrize("models", permutations(["base", "plain0", "tuned0"]), ids="-".join)
def test_the_order_does_not_matter(plan_of, models):
    plan = plan_of(models)
    assert deciding(plan) == ([("tuned0", "plain0")], True)
    assert {arm.name: arm.role for arm in plan.arms} == {"base": "source", "plain0": "control", "tuned0": "retrofit"}


@pytest.mark.parametrize("other", ["longer", "other-data", "distilled", "other-source", "exported"])
def test_a_model_that_was_trained_otherwise_is_a_control_only_if_it_is_named_one(plan_of, other):
    for models in ([other, "tuned0", "base"], ["base", "tuned0", other]):
        assert deciding(plan_of(models)) == ([("tuned0", "base")], False)
    assert deciding(plan_of([other, "tuned0"])) == ([("tuned0", other)], False)
    assert deciding(plan_of(["base", "tuned0"], baseline=other)) == ([("tuned0", other)], False)
    assert deciding(plan_of(["base", "tuned0"], arm=f"control={other}")) == ([("tuned0", "control")], True)


def test_plain_models_are_compared_with_their_source_or_with_the_first(plan_of):
    assert deciding(plan_of(["longer", "base"])) == ([("longer", "base")], False)
    assert deciding(plan_of(["other-base", "base"])) == ([("base", "other-base")], False)
    assert deciding(plan_of(["base"])) == ([], False)


def test_the_models_of_an_arm_are_its_seeds(folder, out, monkeypatch):
    monkeypatch.chdir(folder)
    arms = {"mine": ["tuned0", "tuned1"], "control": ["plain1", "plain0"], "source": "base"}
    found = diffattn.evaluate(arms, out, **SCORING)
    assert found.results["headline"]["pairs"] == [["mine", "control"]] and "one seed" not in found.next_step
    assert found.results["seeds"]["control"] == {"1": "control", "0": "control, seed 0"}
    assert found.results["comparisons"][0]["measures"]["perplexity.loss"]["seeds"] == 2
    flags = ["--out", out, "--tasks", "perplexity", "--lengths", 16, "--samples", 1, "--no-ablation"]
    named = ["--arm", "mine=tuned0,tuned1", "--arm", "control=plain1,plain0", "--arm", "source=base"]
    assert found.next_step.splitlines()[0] in cli("evaluate", *named, *flags)
    assert "given twice" in cli_error("evaluate", *named, "--arm", "again=base", *flags)
    assert "a name and its models" in cli_error("evaluate", "--arm", "tuned0", *flags)
    assert "at least one model" in cli_error("evaluate", *flags)
