"""What `retrofit` and `pretrain` plan alike: the arms, their data, and what the verdict is taken on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from pathlib import Path
from typing import Any, Literal, Self

from diffattn.conversion.collapsing.calibration import MOST_EXAMPLES
from diffattn.core.interface import read_list
from diffattn.data.encoding import Example
from diffattn.data.packing import Packs, PackWriter, stored
from diffattn.devices.hardware import Hardware
from diffattn.errors import DataError, OutputError, SettingsError
from diffattn.evaluation.planning import EvaluationPlan, plan_evaluation
from diffattn.evaluation.tasks.perplexity import HeldOut
from diffattn.finetuning.inputs import Inputs
from diffattn.finetuning.job import Job
from diffattn.finetuning.matching import Match
from diffattn.finetuning.memory import estimate_memory
from diffattn.finetuning.sizing import count_trained, disk_needed, flops_per_token, parameter_sizes
from diffattn.runs.output import Output
from diffattn.runs.store import Run, Step
from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe
from diffattn_settings.commands import Comparing, Evaluating, Measuring, Pretrain, Retrofit
from diffattn_settings.declaring import values_of
from diffattn_settings.values import Positive

CONTROL = "control"
MAX_RUNS = 1000

Trial = tuple[str, float, int]  # the training of one model: its arm, rate and seed


@dataclass(frozen=True)
class Arm:
    """One kind of model. It is trained at every rate with the first seed, and at its best with the others."""

    name: str  # in the report
    stems: Sequence[str]  # of its folders: today's, and then any that it had in a smaller command
    model: Checkpoint  # as it starts, though it may not be written yet
    recipe: Recipe  # with the first seed
    rates: list[float]
    seeds: range
    control: str | None = None  # the name of its control
    free: frozenset[str] = frozenset()  # as in a `Job`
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


@dataclass(frozen=True)
class Experiment:
    options: Comparing
    arms: list[Arm]
    inputs: Inputs  # its held-out data chooses the rates
    evaluation: EvaluationPlan

    @property
    def tokens_per_step(self) -> float:
        return self.arms[0].recipe.batch_size * self.inputs.tokens_per_sequence

    def job(self, arm: Arm) -> Job:
        return Job(arm.model, arm.recipe, Hardware.detect(), self.inputs, arm.match, arm.free)

    def described(self, arm: Arm) -> dict[str, Any]:
        return arm.described(arm.recipe.max_steps * self.tokens_per_step, self.inputs.tokens_per_example)

    def of_reread_data(self) -> Self:
        self.evaluation.note(
            "This run began with another reading of its data, so its models may have been taught differently. They may "
            "have seen any part of that data, so none of it is scored."
        )
        plan = self.evaluation if self.inputs.has_eval_data else self.evaluation.without_held_out()
        return replace(self, inputs=self.inputs.unscored(), evaluation=plan)


def output_of(options: Retrofit | Pretrain, reads: Iterable[Path] = ()) -> Output:
    output = Output.at(options.output, options.overwrite, reads, type(options).__name__.lower())
    if (output.path / CONFIG_FILE).exists():
        raise OutputError(f"{output.path} holds a model. Give {output.command} a folder of its own.")
    return output


def measuring_of(options: Comparing, recipe: Recipe) -> Evaluating:
    return Evaluating(**values_of(options, Measuring), seed=recipe.seed, prompt=recipe.prompt)


def write_halves(examples: Iterable[Example], recipe: Recipe, folder: Path) -> tuple[Packs, Packs]:
    """Those that choose the rates, and those for the verdict. Copies of an example land on one side."""
    sides: dict[int, int] = {}
    paths = (folder / "validation.tokens", folder / "test.tokens")
    with (
        PackWriter(paths[0], recipe.pack_len, recipe.pack) as validation,
        PackWriter(paths[1], recipe.pack_len, recipe.pack) as test,
    ):
        for example in examples:
            (test if sides.setdefault(hash(tuple(example.ids)), len(sides) % 2) else validation).add(stored(example))
    if len(sides) < 2:
        raise DataError(
            f"Comparing models takes at least 2 held-out examples that are not in the training data, and there "
            f"{'is 1' if sides else 'are none'}. Give more data, a lower --seq-len, or --eval-data."
        )
    return Packs(paths[0]), Packs(paths[1])


def plan_verdict(
    models: Sequence[Checkpoint], options: Evaluating, inputs: Inputs, test: list[Packs]
) -> EvaluationPlan:
    """Of the held-out examples and questions, only those in `test` are scored."""
    held_out = HeldOut(chain.from_iterable(packs.examples() for packs in test), inputs.overlap)
    tested = {tuple(example.ids) for example in held_out.examples}
    questions = [row for ids, row in inputs.held_out_questions.items() if ids in tested]
    plan = plan_evaluation(models, options, inputs.trained_on, held_out, questions)
    plan.note(*plan.notes)
    return replace(plan, training_texts=inputs.some_training_texts(models[0].tokenizer, MOST_EXAMPLES))
