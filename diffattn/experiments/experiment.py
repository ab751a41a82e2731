"""What `retrofit` and `pretrain` plan alike: the arms, their data, and what the verdict is taken on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

from diffattn.conversion.collapsing.calibration import MOST_EXAMPLES
from diffattn.data.encoding import Example
from diffattn.data.packing import Packs, PackWriter
from diffattn.devices.hardware import Hardware
from diffattn.errors import DataError, OutputError
from diffattn.evaluation.planning import EvaluationPlan, plan_evaluation
from diffattn.evaluation.tasks.perplexity import HeldOut
from diffattn.experiments.arms import Arm
from diffattn.finetuning.inputs import Inputs
from diffattn.finetuning.job import Job
from diffattn.finetuning.recipe import Recipe
from diffattn.runs.output import Output
from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.model import Checkpoint
from diffattn_settings.commands import Comparing, Evaluating, Measuring, Pretrain, Retrofit
from diffattn_settings.declaring import values_of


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
        return Job(arm.model, arm.recipe, Hardware.detect(), self.inputs, arm.match)

    def described(self, arm: Arm) -> dict[str, Any]:
        return arm.described(arm.recipe.max_steps * self.tokens_per_step, self.inputs.tokens_per_example)

    def of_reread_data(self) -> Self:
        note = (
            "This run began with another reading of its data, so its models may have been taught differently. They may "
            "have seen any part of that data, so none of it is scored."
        )
        plan = self.evaluation if self.inputs.has_eval_data else self.evaluation.without_held_out()
        return replace(self, inputs=self.inputs.unscored(), evaluation=replace(plan, notes=[*plan.notes, note]))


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
            (test if sides.setdefault(hash(tuple(example.ids)), len(sides) % 2) else validation).add(example)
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
    plan.announce()
    return replace(plan, training_texts=inputs.some_training_texts(models[0].tokenizer, MOST_EXAMPLES))
