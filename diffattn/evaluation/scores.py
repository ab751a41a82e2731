"""Each score is stored under all that decides it, so a rerun measures only what is new."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

import torch

from diffattn.data.templates import ChatTemplate
from diffattn.devices.hardware import Hardware
from diffattn.evaluation.planning import EvaluationPlan
from diffattn.evaluation.results import COLLAPSED
from diffattn.evaluation.settings import Task
from diffattn.evaluation.subject import Subject
from diffattn.runs.fingerprints import with_tokenizer
from diffattn.runs.store import Run, Step
from diffattn.weights.inference import on_own_device
from diffattn.weights.model import Checkpoint
from diffattn.weights.tensors import dtype_name

COSTS = "costs"  # stands in for a task's name


@dataclass(frozen=True)
class Scores:
    run: Run
    step: Step
    plan: EvaluationPlan

    def kept(self, model: Checkpoint, form: str, task: Task | None, compute: Callable[[], Any]) -> dict[str, Any]:
        """Without a task, the model's costs."""
        plan = self.plan
        length = min(plan.settings.lengths)
        inputs: dict[str, Any] = {
            "model": with_tokenizer(model),
            "form": form,
            "task": task.name if task else COSTS,
            "examples": task.fingerprint if task else length,
            "prompt": plan.settings.prompt,
            "may_think": ChatTemplate(model.tokenizer).may_think,
            "dtype": dtype_name(plan.dtype),
            "load_in_4bit": plan.options.load_in_4bit,
        }
        if form == COLLAPSED:
            inputs["fit"] = [length, plan.settings.samples, Hardware.detect().on_cpu, list(plan.training_texts)]
        return self.run.kept(self.step, inputs, compute)

    def loss(self, task: Task, model: Checkpoint, dtype: torch.dtype) -> float:
        """One model's mean loss, which the report then finds stored. The other ranks are waiting."""

        @torch.no_grad()
        def compute() -> dict[str, Any]:
            placement = on_own_device() if self.run.ranks.count > 1 else {}
            return asdict(task.run(Subject.load(model, dtype, False, 1, self.run.scratch, **placement)))

        in_dtype = replace(self, plan=replace(self.plan, dtype=dtype))
        return fmean(in_dtype.kept(model, "", task, compute)["scores"]["loss"])
