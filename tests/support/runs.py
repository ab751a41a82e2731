"""Reads and compares what `finetune` wrote."""

import json
import re

import torch
from safetensors.torch import load_file

from diffattn.finetuning.pace import leanest
from diffattn.finetuning.trainer import DiffTrainer
from diffattn.planning.defaults import complete
from tests.support.tolerances import UPDATE


def whole_recipe(recipe, model, hardware, generated):
    return leanest(complete(recipe, model, hardware, generated), model, hardware)


def trained(printed):
    """The folders of the trainings that an experiment has worked on."""
    return re.findall(r"^Training (\S+), run \d+ of \d+\.$", printed, re.MULTILINE)


def weights(folder):
    return load_file(folder / "model.safetensors")


def last_step(folder):
    return json.loads((folder / "diffattn.json").read_text())["steps"][-1]


def log(folder):
    return [json.loads(line) for line in (folder / "training_log.jsonl").read_text().splitlines()]


def changed(folder, start):
    before, after = weights(start), weights(folder)
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name].float(), after[name].float())}


def update_distance(first, second, start):
    """How far two runs ended apart, as a share of how far they moved. Calibration's large step is left out."""
    a, b, origin = (
        torch.cat([t.flatten().float() for n, t in sorted(weights(f).items()) if "norm_" not in n])
        for f in (first, second, start)
    )
    return ((a - b).norm() / (a - origin).norm()).item()


def assert_same_update(first, second, start):
    assert update_distance(first, second, start) < UPDATE


def short_of_memory(monkeypatch, step, when):
    """Run out of memory at the given step, as often as it is tried and `when` holds."""

    def training_step(trainer, *args, real=DiffTrainer.training_step):
        if trainer.state.global_step + 1 == step and when(trainer):
            raise torch.OutOfMemoryError
        return real(trainer, *args)

    monkeypatch.setattr(DiffTrainer, "training_step", training_step)


def at_step(monkeypatch, step, action):
    """Run `action(trainer)` once, as the given step begins."""

    def training_step(trainer, *args, real=DiffTrainer.training_step):
        if trainer.state.global_step + 1 == step and not done:
            done.append(True)
            action(trainer)
        return real(trainer, *args)

    done = []
    monkeypatch.setattr(DiffTrainer, "training_step", training_step)
