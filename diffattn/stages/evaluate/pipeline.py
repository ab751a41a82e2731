"""Evaluation from end to end: plan, measure one model at a time, compare, report."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from diffattn.checkpoint.fingerprints import fingerprint
from diffattn.checkpoint.inference import precision_of
from diffattn.checkpoint.json_files import write_object
from diffattn.checkpoint.loaded import Loaded
from diffattn.checkpoint.loading import library_versions
from diffattn.checkpoint.location import CONFIG_FILE, locate
from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.output import Output
from diffattn.checkpoint.ownership import run_command
from diffattn.checkpoint.run_state import as_asked
from diffattn.checkpoint.side_files import load_tokenizer
from diffattn.errors import OutputError, SettingsError
from diffattn.hardware import Hardware
from diffattn.interface import takes
from diffattn.ranks import Ranks
from diffattn.sources import open_model
from diffattn.stages.evaluate.measuring import measure
from diffattn.stages.evaluate.planning import EvaluationPlan, plan_evaluation
from diffattn.stages.evaluate.report import render_report
from diffattn.stages.evaluate.results import Arm, assemble, finite_or_null
from diffattn.stages.evaluate.scores import Scores
from diffattn_settings.commands import Evaluate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationResult:
    report: Path
    verdicts: list[str]  # a sentence for each comparison
    results: dict[str, Any]  # as in results.json


@takes(Evaluate)
def evaluate(options: Evaluate) -> EvaluationResult:
    """Measure causal models on identical examples, and write `results.json` and `report.html`.

    The same call again goes on after an interruption.
    """
    models = _open_models(options)
    plan = plan_evaluation(models, options)
    plan.settings.reading.check_all_was_used()
    _check_report_folder(target := Output.at(options.out), options.overwrite)
    if not any(task.name == "qa" for task in plan.tasks) and "qa" not in plan.overlap:
        for name in filter(partial(getattr, options), ("distractors", "prompt")):
            logger.warning("--%s has no effect without the qa task.", name)
    plan.announce()
    named, ranks = dict(zip(_short_names(models), models, strict=True)), Ranks.join() if options.all_ranks else Ranks()
    return run_evaluation(plan, named, target, options.overwrite, ranks)


def _open_models(options: Evaluate) -> list[Checkpoint]:
    """Open the models, with the baseline first. One that is named twice is opened once."""
    given = [options.models] if isinstance(options.models, str | os.PathLike | torch.nn.Module) else options.models
    distinct: dict[Any, Any] = {}
    for model in (model for model in [options.baseline, *given] if model is not None):
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        distinct.setdefault(os.path.realpath(name) if name and os.path.exists(name) else name or id(model), model)
    if not distinct:
        raise SettingsError("Give at least one model.")
    models = [
        open_model(model, any_family=True) if isinstance(key, str) else Loaded.of(model)
        for key, model in distinct.items()
    ]
    for model in models:
        if options.load_in_4bit and isinstance(model, Loaded):
            raise SettingsError(f"load_in_4bit applies to folders and Hub ids, and {model.name} is measured as it is.")
        if options.tokenizer is not None and (isinstance(model, Loaded) or model.tokenizer is None):
            is_path = isinstance(options.tokenizer, str | os.PathLike)
            model.tokenizer = load_tokenizer(locate(options.tokenizer), model.config) if is_path else options.tokenizer
    return models


def _short_names(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """Name each folder by the shortest end of its path that is unique, since results get shared."""

    def path_of(model: Checkpoint, number: int) -> tuple[str, ...]:
        if isinstance(model, Loaded):
            return (f"model {number}", type(model.model).__name__)
        return (model.name,) if model.origin.repo_id else model.origin.folder.absolute().parts

    parts = [path_of(model, number) for number, model in enumerate(checkpoints, 1)]
    for depth in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["/".join(path[-depth:]) for path in parts])) == len(parts):
            return names
    raise SettingsError("One model is named twice, as a folder and as its adapter/. Leave one out.")


def _check_report_folder(target: Output, overwrite: bool) -> None:
    if (target.path / CONFIG_FILE).exists() or run_command(target.path) in ("finetune", "retrofit"):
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
) -> EvaluationResult:
    """The first of `models` is the baseline. `extra_pairs` are further comparisons, which lead the report."""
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
            if begun.is_format_1:
                begun.upgrade(as_begun, models, identity(as_begun))
            if restart_if_changed and (changes := begun.changes(identity(as_begun))):
                logger.warning("Evaluating again from the start: %s.", changes)
                begun = None
            else:
                begun.require_same(identity(plan := as_begun))
        begun = begun or home.interrupted(identity(plan))
        with home.running(identity(plan), begun) as scores:
            yield scores, plan.dtype

    def write(into: Output, results: dict[str, Any]) -> None:
        with into.staged({}, keep_run=True) as folder:
            write_object(folder / "results.json", results)
            (folder / "report.html").write_text(render_report(results), encoding="utf-8", errors="replace")

    with ranks.first_enters(target.locked), ranks.first_enters(partial(running, plan)) as (scores, dtype):
        results = _results(replace(plan, dtype=dtype), models, scores, extra_pairs, ranks)
        ranks.first(lambda: write(scores.output, results))
    verdicts = [comparison["verdict"] for comparison in results["comparisons"]]
    return EvaluationResult(target.path / "report.html", verdicts, results)


def _results(
    plan: EvaluationPlan,
    models: dict[str, Checkpoint],
    scores: Scores,
    extra_pairs: Sequence[tuple[str, str]],
    ranks: Ranks,
) -> dict[str, Any]:
    arms: list[Arm] = []
    for index, (name, checkpoint) in enumerate(models.items()):
        arms.append(Arm(name, index, False, arms[0].name if index else None))
        if plan.ablation and checkpoint.is_differential and any(task.ablated for task in plan.tasks):
            arms.append(Arm(f"{name}, second map off", index, True, name))
    outcomes = measure(plan, list(models.values()), arms, scores, ranks)
    descriptions = {
        name: outcomes[name].pop("costs") | {"precision": precision_of(checkpoint, plan.dtype, plan.load_in_4bit)}
        for name, checkpoint in models.items()
    }

    by_precision: dict[str, list[str]] = {}
    for name, description in descriptions.items():
        by_precision.setdefault(description["precision"], []).append(name)
    precisions = [f"Scored in {precision}: {', '.join(names)}." for precision, names in by_precision.items()]
    context = {
        "settings": plan.record(),
        "examples": plan.fingerprints(),
        "overlap": plan.overlap,
        "notes": [*precisions, *plan.notes, *scores.doubts()],
        "device": Hardware.detect().name,
        "versions": library_versions(),
        "models": descriptions,
    }
    return finite_or_null(assemble(arms, plan.tasks, outcomes, extra_pairs) | context)
