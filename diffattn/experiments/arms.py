"""An arm is one kind of model. It is trained at every rate with the first seed, and at its best with the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Literal

from diffattn.core.interface import read_list
from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError
from diffattn.finetuning.matching import Match
from diffattn.finetuning.memory import estimate_memory
from diffattn.finetuning.recipe import Recipe
from diffattn.finetuning.sizing import count_trained, disk_needed, flops_per_token, parameter_sizes
from diffattn.runs.store import Run, Step
from diffattn.weights.model import Checkpoint
from diffattn_settings.commands import Comparing
from diffattn_settings.values import Positive

CONTROL = "control"
MAX_RUNS = 1000

Trial = tuple[str, float, int]  # the training of one model: its arm, rate and seed


@dataclass(frozen=True)
class Arm:
    name: str  # in the report
    stems: Sequence[str]  # of its folders: today's, and then any that it had in a smaller command
    model: Checkpoint  # as it starts, though it may not be written yet
    recipe: Recipe  # with the first seed
    rates: list[float]
    seeds: range
    control: str | None = None  # the name of its control
    match: Match | None = None
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def runs(self) -> int:
        return len(self.rates) + len(self.seeds) - 1

    def steps(self, usual: Step, run: Run) -> dict[Trial, Step]:
        """All that may be made, from one with the inputs that they share. A name leaves out what all have alike."""
        steps = {}
        for lr, seed in product(self.rates, self.seeds):
            rate = [f"-lr{lr}", ""] if len(self.rates) > 1 else ["", f"-lr{lr}"]
            repeat = [f"-seed{seed}", ""] if len(self.seeds) > 1 else ["", f"-seed{seed}"]
            names = list(map("".join, product(self.stems, rate, repeat)))
            step = usual.with_inputs(settings=usual.inputs["settings"] | {"lr": lr, "seed": seed})
            is_counted = lr == self.rates[0] or seed == self.seeds[0]
            steps[self.name, lr, seed] = run.as_begun(replace(step, name=names[0], size=usual.size * is_counted), names)
        return steps

    def described(self, tokens: float | None, example_tokens: float) -> dict[str, Any]:
        """What a run of `tokens` costs."""
        model, recipe, hardware = self.model, self.recipe, Hardware.detect()
        return {
            "name": self.name,
            **self.facts,
            "parameters": sum(parameter_sizes(model).values()),
            "trained_parameters": count_trained(model, recipe, self.match),
            "flops_per_token": flops_per_token(model, example_tokens),
            "tokens": tokens and round(tokens),
            "planned_runs": self.runs,
            "memory": estimate_memory(model, recipe, hardware, self.match).peak,
            "disk": disk_needed(model, recipe, hardware, self.match),
        }


def read_variants(given: Any, known: Sequence[str]) -> list[str]:
    return read_list(given, Literal[*known], "--variant", f"some of {', '.join(known)}")


def read_rates(given: Any) -> list[float]:
    return [] if given is None else sorted(read_list(given, Positive, "--lr", "numbers above 0"))


def read_seeds(options: Comparing, first: int, arms: int) -> range:
    runs = arms * (max(len(read_rates(options.lr)), 1) + options.seeds - 1)
    if not 1 <= options.seeds <= 2**32 - first or runs > MAX_RUNS:
        raise SettingsError(f"--seeds must be at least 1, and one command makes at most {MAX_RUNS:,} runs.")
    return range(first, first + options.seeds)
