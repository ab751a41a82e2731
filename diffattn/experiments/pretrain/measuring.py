"""Measures the finished runs: their logs, their test figures, and `evaluate`'s tasks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffattn.conversion.collapsing.calibration import MOST_EXAMPLES
from diffattn.errors import DataError, SettingsError
from diffattn.evaluation.planning import TASKS, EvaluationPlan, plan_evaluation
from diffattn.evaluation.tasks.perplexity import HeldOut
from diffattn.experiments.pretrain.planning import PretrainingPlan
from diffattn.experiments.pretrain.prepared import Prepared
from diffattn.finetuning.held_out import loss_and_accuracy
from diffattn.weights.inference import load_for_scoring, on_own_device, scoring_dtype
from diffattn.weights.loading import free_memory
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model
from diffattn.weights.training_log import lambda_by_layer, read_log
from diffattn_settings.commands import Evaluating, Measuring
from diffattn_settings.declaring import values_of


def validation_loss(folder: Path) -> float:
    return next(entry["eval_loss"] for entry in reversed(read_log(folder)) if "eval_loss" in entry)


def measure_run(folder: Path, data: Prepared, ranks: int, scratch: Path) -> dict[str, Any]:
    """Each curve is a list of `[step, value]`."""
    model = open_model(folder)
    log = read_log(folder)
    loaded = load_for_scoring(model, scoring_dtype([model]), scratch=scratch, **(on_own_device() if ranks > 1 else {}))
    loss, accuracy = loss_and_accuracy(loaded, data.test.examples())
    del loaded
    free_memory()
    keys = {"validation_loss": "eval_loss", "gradient_norm": "grad_norm"}
    curves = {name: [[entry["step"], entry[key]] for entry in log if key in entry] for name, key in keys.items()}
    lambdas = [[e["step"], {str(n): value for n, value in lambda_by_layer(e).items()}] for e in log if "eval_loss" in e]
    speeds = sorted(entry["tokens_per_second"] for entry in log if "tokens_per_second" in entry)
    found = {"test_loss": loss, "test_accuracy": accuracy, "tokens_per_second": speeds[len(speeds) // 2]}
    return found | curves | {"lambda": lambdas}


def plan_tasks(plan: PretrainingPlan, models: Sequence[Checkpoint], data: Prepared) -> EvaluationPlan:
    """By default, the tasks that fit the length of the training, and `qa` only if there are questions for it."""
    options = Evaluating(**values_of(plan.options, Measuring), seed=plan.recipe.seed, prompt=plan.recipe.prompt)
    options = replace(options, lengths=options.lengths or [max(plan.recipe.seq_len, 16)])
    notes = []
    if options.tasks is None:
        tasks = ["perplexity"] if options.qa is None else ["perplexity", "qa"]
        for name in (name for name in TASKS if name not in ("perplexity", "qa")):
            try:
                plan_evaluation(models, replace(options, tasks=["perplexity", name], qa=None, as_is=False))
                tasks.append(name)
            except (SettingsError, DataError):
                notes.append(f"The {name} task is left out, because it does not fit in so few tokens.")
        options = replace(options, tasks=tasks)
    found = plan_evaluation(models, options, data.inputs.trained_on, HeldOut(data.test.examples()))
    texts = data.inputs.some_training_texts(data.tokenizer, MOST_EXAMPLES)
    return replace(found, training_texts=texts, notes=[*found.notes, *notes])
