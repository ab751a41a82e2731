"""Evaluation from end to end: plan, measure one model at a time, compare, report."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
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
from diffattn.runs.fingerprints import fingerprint
from diffattn.runs.output import Output
from diffattn.runs.ownership import STAGED_COMMANDS, run_command
from diffattn.runs.store import as_asked
from diffattn.weights.inference import precision_of
from diffattn.weights.json_files import write_object
from diffattn.weights.loaded import Loaded
from diffattn.weights.loading import library_versions
from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import listed, open_several, short_names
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
    if options.load_in_4bit and (held := next((model for model in models if isinstance(model, Loaded)), None)):
        raise SettingsError(f"load_in_4bit applies to folders and Hub ids, and {held.name} is measured as it is.")
    plan = plan_evaluation(models, options)
    plan.settings.reading.check_all_was_used()
    _check_report_folder(target := Output.at(options.out), options.overwrite)
    if not any(task.name == "qa" for task in plan.tasks) and "qa" not in plan.overlap:
        for name in filter(partial(getattr, options), ("distractors", "prompt")):
            logger.warning("--%s has no effect without the qa task.", name)
    plan.announce()
    named, ranks = dict(zip(short_names(models), models, strict=True)), Ranks.join() if options.all_ranks else Ranks()
    return run_evaluation(plan, named, target, options.overwrite, ranks)


def _check_report_folder(target: Output, overwrite: bool) -> None:
    if (target.path / CONFIG_FILE).exists() or run_command(target.path) in ("finetune", *STAGED_COMMANDS):
        raise OutputError(f"{target.path} holds a model or its training run. Give the report a folder of its own.")
    target.check(overwrite or Scores(target).any_exists())


def run_evaluation(
    plan: EvaluationPlan,
    models: dict[str, Checkpoint],
    target: Output,
    overwrite: bool,
    ranks: Ranks,
    extra_pairs: Sequence[tuple[str, str]] = (),
    restart_if_changed: bool = False,
    folders: dict[str, str] | None = None,
    final: Path | None = None,
) -> EvaluationResult:
    """The first of `models` is the baseline. `extra_pairs` are further comparisons, which lead the report.

    If the models and the report will be moved, `folders` and `final` say where to.
    """
    home = Scores(target)

    @contextmanager
    def running(plan: EvaluationPlan) -> Iterator[tuple[Scores, torch.dtype]]:
        _check_report_folder(target, overwrite)
        prints = [[name, fingerprint(model, tokenizer=True)] for name, model in models.items()]
        examples = plan.fingerprints()
        asked = as_asked(plan.record() | {"dtype": None}, prints, examples)

        def identity(of: EvaluationPlan) -> dict[str, Any]:
            return {"settings": of.record(), "examples": examples, "models": prints, "asked": asked}

        begun = None if overwrite else home.begun(asked)
        if begun:  # it keeps its dtype, which may have been chosen on another machine
            as_begun = replace(plan, dtype=getattr(torch, begun.saved()["settings"]["dtype"]))
            if begun.is_of_earlier_format:
                begun.upgrade(as_begun, models, identity(as_begun))
            if restart_if_changed and (changes := begun.changes(identity(as_begun))):
                logger.warning("Evaluating again from the start: %s.", changes)
                begun = None
            else:
                begun.require_same(identity(plan := as_begun))
        begun = begun or home.interrupted(identity(plan))
        with home.running(identity(plan), begun) as scores:
            yield scores, plan.dtype

    with ranks.first_enters(target.locked), ranks.first_enters(partial(running, plan)) as (scores, dtype):
        results, answers = _results(replace(plan, dtype=dtype), models, scores, extra_pairs, ranks)
        places = {name: model.name for name, model in models.items() if not isinstance(model, Loaded)} | (folders or {})
        # Results get shared, so they name a folder only by the end of its path.
        ends = {name: name for name in places} | {name: Path(path).name for name, path in (folders or {}).items()}
        results["advice"] = asdict(advise(results, ends, target.path.name))
        ranks.first(lambda: _write(scores.output, results, answers, plan.training_texts))
    verdicts = [comparison["verdict"] for comparison in results["comparisons"]]
    next_step = advise(results, places, str(final or target.path)).in_words
    return EvaluationResult(target.path / "report.html", verdicts, results, next_step, answers)


def _write(into: Output, results: dict[str, Any], answers: list[dict[str, Any]], training_texts: Sequence[str]) -> None:
    with into.staged({}, keep_run=True) as folder:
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
    outcomes = measure(plan, list(models.values()), arms, scores, ranks)
    checkpoints = list(models.values())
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
        "notes": [*precisions, *plan.notes, *scores.doubts()],
        "device": Hardware.detect().name,
        "versions": library_versions(),
        "models": {name: descriptions.pop(name) for name in models},
        "collapsed": descriptions,
    }
    replies = {name: found for name, found in take_replies(outcomes).items() if name in models}
    questions = next((task.questions() for task in plan.tasks if isinstance(task, QA)), [])
    return finite_or_null(assemble(arms, plan.tasks, outcomes, extra_pairs) | context), answer_rows(questions, replies)
