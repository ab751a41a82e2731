"""Each score is stored under all that decides it, so a rerun measures only what is new."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from diffattn.data.templates import ChatTemplate
from diffattn.devices.hardware import Hardware
from diffattn.evaluation.planning import EvaluationPlan
from diffattn.evaluation.results import COLLAPSED, Arm
from diffattn.runs.store import Run, Step
from diffattn.weights.model import Checkpoint
from diffattn.weights.tensors import dtype_name

COSTS = "costs"  # stands in for a task's name


@dataclass(frozen=True)
class Scores:
    run: Run
    step: Step
    plan: EvaluationPlan

    def kept(self, arm: Arm, model: Checkpoint, task: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        plan = self.plan
        _, fingerprint = self.step.inputs["models"][arm.model]
        length = min(plan.settings.lengths)
        inputs = {
            "model": fingerprint,
            "form": arm.form,
            "task": task,
            "examples": length if task == COSTS else self.step.inputs["examples"][task],
            "prompt": plan.settings.prompt,
            "may_think": ChatTemplate(model.tokenizer).may_think,
            "dtype": dtype_name(plan.dtype),
            "load_in_4bit": plan.load_in_4bit,
        }
        if arm.form == COLLAPSED:
            inputs["fit"] = [length, plan.settings.samples, Hardware.detect().on_cpu, list(plan.training_texts)]
        return self.run.kept(self.step, inputs, compute)
