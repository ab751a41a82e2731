"""Evaluation from end to end: plan, measure one model at a time, compare, report."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from diffattn.core.interface import takes
from diffattn.devices.hardware import Hardware
from diffattn.devices.ranks import Ranks
from diffattn.errors import OutputError, SettingsError
from diffattn.evaluation.advice import COLLAPSE_DATA_FILE, advise
from diffattn.evaluation.answers import answer_rows, take_replies, write_answers
from diffattn.evaluation.measuring import measure
from diffattn.evaluation.planning import EvaluationPlan, plan_evaluation
from diffattn.evaluation.report import render_report
from diffattn.evaluation.results import COLLAPSED, OFF, Arm, assemble, finite_or_null
from diffattn.evaluation.scores import Scores
from diffattn.evaluation.tasks.qa import QA
from diffattn.runs.fingerprints import Inputs, with_tokenizer
from diffattn.runs.output import Output
from diffattn.runs.state import ITSELF, checkpoint_folders, read_state
from diffattn.runs.store import Run, Step
from diffattn.weights.inference import precision_of
from diffattn.weights.json_files import write_object
from diffattn.weights.loaded import Loaded
from diffattn.weights.loading import library_versions
from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import listed, open_several, short_names
from diffattn.weights.tensors import dtype_name
from diffattn_settings.commands import Evaluate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationResult:
    report: Path
    verdicts: list[str]  # a sentence for each comparison
    results: dict[str, Any]  # as in results.json
    next_step: str = ""  # which model to ship, with the command
    answers: list[dict[str, Any]] = field(default_factory=list)  # each question of `qa`, with the models' replies


@takes(Evaluate)
def evaluate(options: Evaluate) -> EvaluationResult:
    """Measure causal models on identical examples, and write `results.json` and `report.html`.

    The same call again goes on after an interruption.
    """
    models = open_several([options.baseline, *listed(options.models)], options.tokenizer)
    for model in models:
        if options.load_in_4bit and isinstance(model, Loaded):
            raise SettingsError(f"load_in_4bit applies to folders and Hub ids, and {model.name} is measured as it is.")
    plan = plan_evaluation(models, options)
    plan.settings.reading.check_all_was_used()
    output = Output.at(options.out, options.overwrite, command="evaluate")
    holds_model = (output.path / CONFIG_FILE).exists() or checkpoint_folders(output.path)
    if holds_model or output.holds not in (None, "evaluate"):
        raise OutputError(f"{output.path} holds a model or its training run. Give the report a folder of its own.")
    if not any(task.name == "qa" for task in plan.tasks) and "qa" not in plan.overlap:
        for name in ("distractors", "prompt"):
            if getattr(options, name):
                logger.warning("--%s has no effect without the qa task.", name)
    plan.announce()

    named = dict(zip(short_names(models), models, strict=True))
    ranks = Ranks.join() if options.all_ranks else Ranks()
    inputs = ranks.first(lambda: _inputs(plan, named))
    step = Step(ITSELF, inputs)
    with Run.locked(output, ranks, inputs) as run, run.doing([step], models) as run:
        return evaluate_step(run, step, plan, named)


def _inputs(plan: EvaluationPlan, models: dict[str, Checkpoint]) -> Inputs:
    return {
        "settings": {key: value for key, value in plan.record().items() if key != "dtype"},
        "models": [[name, with_tokenizer(model)] for name, model in models.items()],
        "examples": plan.fingerprints(),
    }


def evaluate_step(
    run: Run,
    step: Step,
    plan: EvaluationPlan,
    models: dict[str, Checkpoint],
    folders: dict[str, Path] | None = None,
    extra_pairs: Sequence[tuple[str, str]] = (),
) -> EvaluationResult:
    """Measure what has no stored score, and write the report. All ranks call this.

    The first of `models` is the baseline. `folders` says where the models that this run made will be in the end.
    `extra_pairs` are further comparisons, which lead the report.
    """
    inputs = step.inputs or run.ranks.first(lambda: _inputs(plan, models))
    plan = replace(plan, dtype=run.ranks.first(lambda: _dtype(run.folder(step), inputs, plan.dtype)))
    step = replace(step, inputs=inputs, defaults={"dtype": dtype_name(plan.dtype)})
    run.keep_progress(step)
    results, answers = _results(plan, models, Scores(run, step, plan), extra_pairs, run.ranks)

    report = run.final_folder(step)
    places = {name: model.name for name, model in models.items() if not isinstance(model, Loaded)}
    ends = {name: name for name in places}  # results get shared, so they name a folder only by the end of its path
    for name, folder in (folders or {}).items():
        places[name] = str(folder)
        ends[name] = folder.name
    results["advice"] = asdict(advise(results, ends, report.name))
    run.ranks.first(lambda: _write(run, step, results, answers, plan.training_texts))
    verdicts = [comparison["verdict"] for comparison in results["comparisons"]]
    next_step = advise(results, places, str(report)).in_words
    return EvaluationResult(report / "report.html", verdicts, results, next_step, answers)


def _dtype(folder: Path, inputs: Inputs, usual: torch.dtype) -> torch.dtype:
    """The same models keep the dtype of their stored scores, which may have been chosen on another machine."""
    saved = read_state(folder)
    if saved.get("inputs", {}).get("models") == inputs["models"]:
        return getattr(torch, saved["defaults"]["dtype"])
    return usual


def _write(
    run: Run, step: Step, results: dict[str, Any], answers: list[dict[str, Any]], training_texts: Sequence[str]
) -> None:
    with run.writing(step, {}) as folder:
        write_object(folder / "results.json", results)
        (folder / "report.html").write_text(render_report(results), encoding="utf-8", errors="replace")
        if answers:
            write_answers(answers, folder)
        if COLLAPSE_DATA_FILE in results["advice"]["command"]:
            lines = (json.dumps({"text": text}) + "\n" for text in training_texts)
            (folder / COLLAPSE_DATA_FILE).write_text("".join(lines), encoding="utf-8")


def _results(
    plan: EvaluationPlan,
    models: dict[str, Checkpoint],
    scores: Scores,
    extra_pairs: Sequence[tuple[str, str]],
    ranks: Ranks,
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The content of `results.json`, and the rows that stay out of it."""
    arms: list[Arm] = []
    for index, (name, checkpoint) in enumerate(models.items()):
        arms.append(Arm(name, index, "", arms[0].name if index else None))
        if plan.ablation and any(task.ablated for task in plan.tasks):
            if checkpoint.is_differential or checkpoint.is_diffllama:
                arms.append(Arm(f"{name}, second map off", index, OFF, name))
            if checkpoint.is_differential and not isinstance(checkpoint, Loaded):
                arms.append(Arm(f"{name}, collapsed", index, COLLAPSED, name))
    checkpoints = list(models.values())
    outcomes = measure(plan, checkpoints, arms, scores, ranks)
    descriptions = {
        arm.name: outcomes[arm.name].pop("costs")
        | {"precision": precision_of(checkpoints[arm.model], plan.dtype, plan.load_in_4bit)}
        | {"tuned": checkpoints[arm.model].last_finetune is not None}
        for arm in arms
        if arm.form != OFF
    }

    by_precision: dict[str, list[str]] = {}
    for name in models:
        by_precision.setdefault(descriptions[name]["precision"], []).append(name)
    precisions = [f"Scored in {precision}: {', '.join(names)}." for precision, names in by_precision.items()]
    context = {
        "settings": plan.record(),
        "examples": plan.fingerprints(),
        "overlap": plan.overlap,
        "notes": [*precisions, *plan.notes],
        "device": Hardware.detect().name,
        "versions": library_versions(),
        "models": {name: descriptions.pop(name) for name in models},
        "collapsed": descriptions,
    }
    replies = {name: found for name, found in take_replies(outcomes).items() if name in models}
    questions = next((task.questions() for task in plan.tasks if isinstance(task, QA)), [])
    return finite_or_null(assemble(arms, plan.tasks, outcomes, extra_pairs) | context), answer_rows(questions, replies)
