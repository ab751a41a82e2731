"""Several processes reach the result of one."""

import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from transformers.integrations import deepspeed

from diffattn.devices.hardware import Hardware
from diffattn.finetuning import trainable
from diffattn.finetuning.sizing import count_trained
from diffattn.planning import effects
from diffattn.weights.opening import open_model
from diffattn.weights.recipe import Recipe
from tests.support.processes import cli, cli_error, launcher, run, run_python
from tests.support.runs import assert_same_update, last_step, update_distance
from tests.support.tiny import load

pytestmark = pytest.mark.slow


@pytest.mark.distributed
@pytest.mark.sweep
def test_two_cpu_ranks_under_ddp_reach_the_weights_of_one(zoo, arguments, tune, out, tmp_path):
    """The `paper` variant takes in the most: calibration, the ramp, and a teacher."""
    start = zoo.converted("llama", "paper")
    printed = run(
        [*launcher(2), "-m", "diffattn_cli", *arguments(out, "--batch-size", 4, model=start)],
        tmp_path,
        ACCELERATE_USE_CPU="true",
    )
    single = tune("single", model=start)
    assert printed.count("Wrote") == 1
    assert last_step(out)["processes"] == 2
    assert_same_update(out, single, start)
    assert last_step(out)["loss_after"] == pytest.approx(last_step(single)["loss_after"], rel=1e-4)
    assert update_distance(tune("half", "--batch-size", 2, model=start), single, start) > 0.1


@pytest.mark.distributed
@pytest.mark.sweep
def test_fully_shard_over_two_cpu_ranks_gives_the_same_gradients(zoo, tmp_path):
    code = """
        import sys, torch, torch.distributed as dist
        from pathlib import Path
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from diffattn.weights.opening import open_model
        from diffattn.finetuning.objective import summed_loss
        from diffattn.weights.recipe import Recipe
        from diffattn.finetuning.trainable import make_trainable
        from tests.support.tiny import load, token_ids
        from tests.support.tolerances import GRADIENT, assert_same

        dist.init_process_group("gloo")
        assert dist.get_world_size() == 2
        mesh = init_device_mesh("cpu", (2,))

        def build(folder, trains):
            torch.manual_seed(0)
            model = make_trainable(load(folder), open_model(folder), Recipe(trains=trains), None)
            for name, parameter in model.named_parameters():
                if "lora_B" in name:
                    torch.nn.init.normal_(parameter, std=0.05)
            return model

        def loss(model, ids):
            return summed_loss(model, dict(input_ids=ids, labels=ids, position_ids=torch.arange(14)[None])) / len(ids)

        for folder, trains in zip(map(Path, sys.argv[1:]), ["lora"] * 4 + ["full"], strict=True):
            whole, sharded = build(folder, trains), build(folder, trains)
            for layer in sharded.get_decoder().layers:
                fully_shard(layer, mesh=mesh)
            if trains == "full":  # an untied head is a unit of its own, whose weights are gathered only for its call
                fully_shard(sharded.lm_head, mesh=mesh)
            fully_shard(sharded, mesh=mesh, reshard_after_forward=True)
            loss(whole, token_ids()).backward()
            loss(sharded, token_ids()[dist.get_rank(), None]).backward()
            trained = {name: p for name, p in sharded.named_parameters() if p.requires_grad}
            assert any("diff_mix" in name for name in trained)
            for name, parameter in trained.items():
                assert parameter.to_local().numel() < parameter.numel()
                assert_same(parameter.grad.full_tensor(), whole.get_parameter(name).grad, GRADIENT, name)
    """
    folders = [zoo.perturbed("llama", variant) for variant in ("split", "v2", "paper", "grouped")] + [
        zoo.perturbed("granite")
    ]
    run_python(code, tmp_path, *folders, package=True, ranks=2)


@pytest.mark.parametrize(("flags", "skipped"), [([], 4), (["--set", "sync_each_batch=true"], 0)])
def test_sync_each_batch_exchanges_the_gradients_of_every_micro_batch(tune, monkeypatch, flags, skipped):
    """Four steps of two micro-batches each. The setting is refused for one process, so this one claims to be two."""
    two = replace(Hardware.detect(), ranks=2)
    monkeypatch.setattr(effects, "Hardware", SimpleNamespace(detect=lambda: two))
    monkeypatch.setattr(Accelerator, "no_sync", no_sync := mock.MagicMock())
    tune("tuned", "--batch-size", 2, *flags)
    assert no_sync.call_count == skipped


def test_fsdp_on_a_cpu_is_refused_and_not_run_as_ddp(arguments, out, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert "FSDP needs GPUs" in cli_error(*arguments(out))


def test_qlora_under_zero3_is_refused_before_loading(arguments, out, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "3")
    assert "cannot divide 4-bit" in cli_error(*arguments(out, "--recipe", "qlora", "--dry-run"))


def test_zero3s_rounded_rope_frequencies_are_restored(zoo, monkeypatch):
    start = open_model(zoo.converted())
    rounded = load(zoo.converted()).bfloat16()
    monkeypatch.setattr(start, "from_pretrained", lambda **options: rounded)
    for under_zero3 in (False, True):
        monkeypatch.setattr(trainable, "is_deepspeed_zero3_enabled", lambda answer=under_zero3: answer)
        found = trainable.load_model(start, Recipe(), torch.device("cpu"), "base").model.rotary_emb.inv_freq
        assert torch.equal(found.float(), load(zoo.converted()).model.rotary_emb.inv_freq) == under_zero3


def test_no_skeleton_is_built_under_zero3(zoo, monkeypatch):
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", lambda: SimpleNamespace(is_zero3=lambda: True))
    assert count_trained(open_model(zoo.converted()), Recipe(trains="second-map")) == 3 * (73 * 192 + 18)
    assert deepspeed.is_deepspeed_zero3_enabled()


def test_the_recipes_precision_beats_the_launchers(zoo, tune, monkeypatch):
    usual = tune("usual")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert_same_update(tune("launched"), usual, zoo.perturbed())


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["one-gpu", "ddp", "fsdp2", "zero2", "zero3"])
def test_each_preset_through_the_command(zoo, arguments, tune, out, tmp_path, preset):
    ranks = 1 if preset == "one-gpu" else 2
    if torch.cuda.device_count() < ranks or (preset.startswith("zero") and not find_spec("deepspeed")):
        pytest.skip("needs two GPUs, and DeepSpeed for ZeRO")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", cli("preset", preset).strip()]
    run([*launch, "--num_processes", ranks, "-m", "diffattn_cli", *arguments(out, "--batch-size", 4)], tmp_path)
    assert last_step(out)["processes"] == ranks
    assert last_step(out)["sharding"] == {"fsdp2": "FSDP", "zero2": "DeepSpeed", "zero3": "DeepSpeed"}.get(preset)
    assert last_step(out)["loss_after"] == pytest.approx(last_step(tune("single"))["loss_after"], rel=0.05)
