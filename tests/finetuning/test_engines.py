"""`retrofit` under each preset, on the real engines, ends where one process does."""

import json
import sys
from importlib.util import find_spec

import pytest
import torch

from diffattn.devices.hardware import Hardware
from diffattn.finetuning.sizing import checkpoint_bytes
from diffattn.weights.opening import open_model
from diffattn.weights.recipe import Recipe
from tests.support.launching import free_port, killing_at, launch_arguments, on_two_ranks
from tests.support.processes import cli, run
from tests.support.runs import assert_same_update, last_step, log, short_of_memory, update_distance, weights
from tests.support.tiny import random_model, save, with_untrained_end
from tests.support.tolerances import UPDATE, assert_same

pytestmark = [
    pytest.mark.slow,
    pytest.mark.distributed,
    pytest.mark.skipif(torch.accelerator.is_available(), reason="it needs CPU ranks"),
]

SHARDING = {"ddp": (None, 0), "fsdp2": ("FSDP", 3), "zero2": ("DeepSpeed", 2), "zero3": ("DeepSpeed", 3)}
MEASURING = ["--tasks", "perplexity,outliers", "--lengths", 64, "--samples", 1]


def presets(*in_every_run):
    lacking = pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
    cases = [
        pytest.param(name, marks=[*[pytest.mark.sweep] * (name not in in_every_run), *[lacking] * ("zero" in name)])
        for name in SHARDING
    ]
    return pytest.mark.parametrize("preset", cases)


@pytest.fixture(scope="module")
def retrofit(zoo, chats):
    training = ["--data", chats, "--max-steps", 3, "--seq-len", 96, "--batch-size", 4, "--lr", 3e-3]
    fixed = ["--set", "precision=fp32", "--set", "save_every=1", "--set", "gradient_checkpointing=true"]
    fixed += ["--set", "held_out_examples=3"]
    return lambda output: ["retrofit", zoo.shallow(), output, "--control", *training, *fixed, *MEASURING]


@pytest.fixture(scope="module")
def single(retrofit, tmp_path_factory):
    cli(*retrofit(folder := tmp_path_factory.mktemp("single") / "out"))
    return folder


def means(folder):
    return json.loads((folder / "results.json").read_text())["means"]


def assert_agrees(zoo, out, single, preset):
    for stage, start in (("model", single / "converted"), ("control", zoo.shallow())):
        assert (last_step(out / stage)["processes"], last_step(out / stage)["sharding"]) == (2, SHARDING[preset][0])
        assert_same_update(out / stage, single / stage, start)
        assert last_step(out / stage)["loss_after"] == pytest.approx(last_step(single / stage)["loss_after"], rel=1e-4)
    found, expected = means(out / "report"), means(single / "report")
    assert list(found) == list(expected)
    for name in expected:
        assert found[name] == pytest.approx(expected[name], rel=1e-3)
    assert expected["retrofit"] != pytest.approx(expected["source"], rel=1e-3)


def assert_size_was_foreseen(tuned, start, preset):
    recipe = Recipe(**last_step(tuned)["recipe"])
    foreseen = checkpoint_bytes(open_model(start), recipe, Hardware("cuda", "", 0, True, 2, *SHARDING[preset]))
    saved = max((tuned / "checkpoints").glob("checkpoint-*"))
    size = sum(path.stat().st_size for path in saved.rglob("*") if path.is_file())
    assert 0.6 * foreseen < size < foreseen + 1_000_000  # names and indices weigh much in a tiny model


@pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
@pytest.mark.sweep
def test_zero3_agrees_with_one_process(zoo, retrofit, single, tmp_path, out):
    ended, printed = on_two_ranks("zero3", tmp_path, retrofit(out))
    assert ended, printed
    assert_agrees(zoo, out, single, "zero3")


@presets("fsdp2")
def test_killed_and_rerun_it_agrees_with_one_process(zoo, retrofit, single, tmp_path, out, preset):
    ended, printed = on_two_ranks(
        preset, tmp_path, retrofit(out), before=killing_at(".partial/checkpoint-2/trainer_state")
    )
    assert not ended and (out / "model/checkpoints/checkpoint-1").exists(), printed
    ended, printed = on_two_ranks(preset, tmp_path, retrofit(out))
    assert ended and printed.count("report.html") == 1, printed
    assert printed.count("step 1/3  loss") == 1  # only the control's
    assert (
        0
        < printed.count(" took ")
        < sum(map(len, json.loads((out / "report/results.json").read_text())["outcomes"].values()))
    )
    assert_agrees(zoo, out, single, preset)
    assert_size_was_foreseen(out / "model", out / "converted", preset)


@presets()
def test_the_default_recipe_in_bf16_keeps_lambda_and_rope_exact(zoo, arguments, tune, tmp_path, out, preset):
    flags = ["--batch-size", 4, "--max-steps", 2, "--set", "precision=bf16"]
    ended, printed = on_two_ranks(preset, tmp_path, arguments(out, *flags[:4]))
    assert ended and last_step(out)["recipe"]["precision"] == "bf16", printed
    alone = tune("alone", *flags)
    assert update_distance(out, alone, zoo.perturbed()) < 0.3
    assert log(out)[0]["eval_loss"] == pytest.approx(log(alone)[0]["eval_loss"], rel=2e-3)
    for name, tensor in weights(out).items():
        assert ".diff_mix." not in name or not torch.equal(tensor, tensor.bfloat16().float())


@presets()
@pytest.mark.parametrize("recipe", ["second-map", "full", "temperature"])
def test_the_other_recipes(zoo, arguments, tune, tmp_path, out, preset, recipe):
    start = zoo.source("llama") if recipe == "temperature" else zoo.perturbed()
    flags = ["--recipe", recipe, "--batch-size", 4, "--set", "precision=fp32", "--set", "save_every=2"]
    command = arguments(out, *flags, model=start)
    ended, printed = on_two_ranks(preset, tmp_path, command, before=killing_at(".partial/checkpoint-4/trainer_state"))
    assert not ended, printed
    ended, printed = on_two_ranks(preset, tmp_path, command, arguments(tmp_path / "bf16", *flags[:4], model=start))
    assert ended and "step 1/4  loss" not in printed.partition("Wrote")[0], printed
    assert_same_update(out, alone := tune("alone", *flags, model=start), start)
    assert update_distance(tmp_path / "bf16", alone, start) < 0.4
    assert last_step(out)["recipe"]["sync_each_batch"] == (preset == "fsdp2")
    if recipe != "temperature":
        assert_size_was_foreseen(out, start, preset)


@presets()
@pytest.mark.parametrize(("family", "recipe"), [("gpt2", "attention"), ("gpt_neox", "lora")])
def test_fused_projections_take_equal_steps_and_a_rank_may_idle(
    zoo, arguments, tune, tmp_path, out, preset, family, recipe
):
    start = zoo.converted(family)
    flags = ["--recipe", recipe, "--batch-size", 3, "--set", "precision=fp32"]
    ended, printed = on_two_ranks(preset, tmp_path, arguments(out, *flags, model=start))
    assert ended and "idle" in printed, printed
    assert update_distance(out, tune("alone", *flags, model=start), start) < 0.05
    assert update_distance(out, tune("unslowed", *flags, "--set", "equal_steps=false", model=start), start) > 0.3


@pytest.mark.sweep
def test_under_fsdp2_every_rank_gets_the_stored_bias_of_a_router(zoo, arguments, tune, tmp_path, out):
    model = random_model("glm4_moe")
    biases = [tensor for name, tensor in model.named_buffers() if name.endswith("e_score_correction_bias")]
    for bias in biases:
        bias.copy_(torch.arange(len(bias)))
    start, flags = tmp_path / "source", ["--batch-size", 4, "--set", "precision=fp32"]
    save(model, start)
    ended, printed = on_two_ranks("fsdp2", tmp_path, arguments(out, *flags, model=start))
    assert biases and ended, printed
    assert_same_update(out, alone := tune("alone", *flags, model=start), start)
    unbiased = tune("unbiased", *flags, model=zoo.source("glm4_moe"))
    found, expected, control = (log(folder)[0]["eval_loss"] for folder in (out, alone, unbiased))
    assert found == pytest.approx(expected, rel=1e-5) and found != pytest.approx(control, rel=1e-4)


@presets()
def test_through_accelerate_launch_itself(zoo, retrofit, single, tmp_path, out, preset):
    launch = [sys.executable, "-m", "accelerate.commands.launch", *launch_arguments(preset, free_port())]
    run([*launch, "-m", "tests.support.launching", *retrofit(out)], tmp_path, DS_ACCELERATOR="cpu")
    assert_agrees(zoo, out, single, preset)


def second_rank_holds_one_sequence():
    short_of_memory(pytest.MonkeyPatch(), 2, lambda own: own.args.process_index and own.args.train_batch_size > 1)


@presets()
def test_after_one_rank_ran_out_of_memory_all_step_down(zoo, arguments, tune, tmp_path, out, preset):
    start, flags = zoo.shallow(), ["--batch-size", 4, "--set", "precision=fp32", "--set", "save_every=1"]
    command = arguments(out, *flags, model=start)
    ended, printed = on_two_ranks(preset, tmp_path, command, before=second_rank_holds_one_sequence)
    assert not ended and "for a micro-batch of 2" in printed and "it takes a micro-batch of 1" in printed, printed
    ended, printed = on_two_ranks(preset, tmp_path, command, before=second_rank_holds_one_sequence)
    assert ended and "step 1/4" not in printed, printed
    assert_same_update(out, tune("single", *flags, model=start), start)


def test_the_evaluate_command_divides_its_examples_and_shares_an_error(zoo, tmp_path, out):
    command = ["evaluate", zoo.source("llama"), zoo.perturbed(), *MEASURING, "--out"]
    ended, printed = on_two_ranks("ddp", tmp_path, [*command, out], [*command, out, "--seed", 1])
    assert not ended and "`seed` was 0" in printed and "Traceback" not in printed
    cli(*command, tmp_path / "alone")
    for name, own in means(tmp_path / "alone").items():
        assert means(out)[name] == pytest.approx(own, rel=1e-5)


@presets("fsdp2")
@pytest.mark.parametrize("tied", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_an_untrained_end_token_is_trained_as_in_one_process(arguments, tune, tmp_path, out, preset, tied):
    blank = with_untrained_end(tmp_path / "blank", tie_word_embeddings=tied, num_hidden_layers=1)
    flags = ["--batch-size", 4, "--max-steps", 3, "--set", "precision=fp32", "--set", "save_every=1"]
    command = arguments(out, *flags, model=blank)
    ended, printed = on_two_ranks(preset, tmp_path, command, before=killing_at(".partial/checkpoint-2/trainer_state"))
    assert not ended and (out / "checkpoints/checkpoint-1").exists(), printed
    ended, printed = on_two_ranks(preset, tmp_path, command)
    assert ended, printed
    alone = tune("alone", *flags, model=blank)
    assert_same_update(out, alone, blank)
    for name in {"model.embed_tokens.weight", "lm_head.weight"} & weights(blank).keys():
        assert weights(out)[name][2].any() and not weights(blank)[name][2].any()
        assert_same(weights(out)[name][2], weights(alone)[name][2], UPDATE)
