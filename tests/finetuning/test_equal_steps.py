"""A head acts as Q1 + g·(Q1 − Q2), and that moves as far in a step as a plain model's Q does. So does K."""

import pytest
import torch

import diffattn
from diffattn.commands.random_start import initialized
from diffattn.finetuning.equal_steps import step_factors
from diffattn.modeling_diff.diff_config import paper_lambda_init
from diffattn.weights.opening import open_model
from diffattn.weights.projections import first_group, second_group
from tests.support import tiny

LAYER = 2
RATE = 1e-3
PAPERS_G = paper_lambda_init(LAYER) / (1 - paper_lambda_init(LAYER))


@pytest.fixture
def moves(chats, tmp_path):
    """What one step adds to the effective Q, K and V of a layer."""

    def run(start, recipe, g=0.0, **settings):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        one_step = {"max_steps": 1, "seq_len": 96, "batch_size": 2, "held_out_examples": 0, "lr": RATE}
        diffattn.finetune(start, out, data=chats, recipe=recipe, **one_step | settings)
        before, after = effective(start, g), effective(out, g)
        return {name: after[name] - before[name] for name in before}

    return run


def effective(folder, g):
    model = open_model(folder)
    first = first_group(model.tensors, model.layout, LAYER)
    second = first | second_group(model, LAYER) if g else first
    names = ("q_proj.weight", "k_proj.weight", "v_proj.weight")
    return {name[0]: torch.lerp(first[name].load(), second[name].load(), -g) for name in names}


def ratios(found, control):
    return {name: (found[name].norm() / control[name].norm()).item() for name in control}


@pytest.mark.parametrize(
    ("family", "variant", "start", "g", "too_fast"),
    [
        ("llama", "split", None, 1.0, "qk"),
        ("llama", "shared", 0.75, 3.0, "q"),
        ("llama", "v2", None, 1.0, "q"),
        ("llama", "paper", None, PAPERS_G, "qk"),
        ("gpt2", "split", None, 1.0, "qk"),
        ("gpt_neox", "shared", None, 1.0, "q"),
    ],
)
@pytest.mark.slow
def test_in_full_tuning_each_projection_moves_as_far_as_the_controls(
    zoo, moves, tmp_path, family, variant, start, g, too_fast
):
    converted = diffattn.convert(zoo.source(family), tmp_path / "in", variant=variant, lambda_init=start).output
    control = moves(zoo.source(family), "attention")
    assert ratios(moves(converted, "attention", g), control) == pytest.approx(dict.fromkeys("qkv", 1), rel=0.03)
    unslowed = ratios(moves(converted, "attention", g, equal_steps=False), control)
    expected = {name: 1 + 2 * g if name in too_fast else 1 for name in "qkv"}
    assert unslowed == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("family", "variant", "too_fast"), [("llama", "split", "qk"), ("gpt_neox", "v2", "q")])
@pytest.mark.slow
def test_under_lora_each_projection_moves_as_far_downhill_as_the_controls(zoo, moves, family, variant, too_fast):
    """Each adapter has a random subspace of its own, so the moves are compared along the step of full tuning."""
    downhill = moves(zoo.source(family), "attention")

    def progress(start, **settings):
        found = moves(start, "lora", lora_rank=512, **settings)
        return {name: (found[name] * downhill[name]).sum() for name in found}

    control = progress(zoo.source(family))
    for equal_steps, factor in ((True, 1), (False, 3)):
        found = progress(zoo.converted(family, variant), g=1.0, equal_steps=equal_steps)
        expected = {name: factor if name in too_fast else 1 for name in "qkv"}
        assert ratios(found, control) == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_a_matched_control_gains_no_speed_from_its_higher_rank(zoo, moves, tmp_path):
    downhill = moves(zoo.source("llama"), "attention")["v"]
    found = moves(zoo.converted("llama", "split"), "lora", lora_rank=512, lora_targets="attention")["v"]
    settings = {"match": tmp_path / "1", "lora_targets": "attention"}
    for equal_steps, factor in ((True, 1), (False, 1.5)):
        control = moves(zoo.source("llama"), "lora", equal_steps=equal_steps, **settings)["v"]
        assert ((control * downhill).sum() / (found * downhill).sum()).item() == pytest.approx(factor, rel=0.1)


@pytest.mark.slow
def test_a_twin_that_is_trained_alone_moves_the_head_as_far_too(zoo, moves, tmp_path):
    converted = diffattn.convert(zoo.source("llama"), tmp_path / "in", lambda_init=0.75).output
    control = moves(zoo.source("llama"), "attention")
    for equal_steps, factor in ((True, 1), (False, 3)):
        found = ratios(moves(converted, "second-map", 3.0, equal_steps=equal_steps), control)
        assert found == pytest.approx({"q": factor, "k": factor, "v": 0}, rel=0.03)


@pytest.mark.slow
def test_grouped_starts_without_subtraction_and_needs_no_slowing(zoo, moves):
    found = ratios(moves(zoo.converted("llama", "grouped"), "attention"), moves(zoo.source("llama"), "attention"))
    assert found == pytest.approx(dict.fromkeys("qkv", 1), rel=0.01)


def test_groups_that_began_apart_are_not_slowed(zoo, out):
    model = tiny.load(zoo.converted())
    assert len(step_factors(model, open_model(zoo.converted()))) == 3 * 8
    assert step_factors(model, open_model(tiny.save(initialized(model.config, 0), out))) == {}
