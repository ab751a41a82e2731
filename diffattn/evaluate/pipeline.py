"""Evaluation from end to end: plan, measure one model at a time, compare, report."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from diffattn.checkpoint.fingerprints import fingerprint
from diffattn.checkpoint.inference import precision_of
from diffattn.checkpoint.json_files import write_object
from diffattn.checkpoint.loading import free_memory, library_versions
from diffattn.checkpoint.location import CONFIG_FILE
from diffattn.checkpoint.model import Checkpoint, open_checkpoint
from diffattn.checkpoint.output import Output
from diffattn.checkpoint.ownership import run_command
from diffattn.checkpoint.run_state import as_asked
from diffattn.errors import OutputError, SettingsError
from diffattn.evaluate.costs import describe
from diffattn.evaluate.planning import PathLike, Plan, make_plan
from diffattn.evaluate.probe import NotProbeable
from diffattn.evaluate.report import render_report
from diffattn.evaluate.results import Arm, assemble, finite_or_null
from diffattn.evaluate.scores import Scores
from diffattn.evaluate.settings import Outcome, Task
from diffattn.evaluate.subject import Subject

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationResult:
    report: Path
    verdicts: list[str]  # a sentence for each comparison
    results: dict[str, Any]  # as in results.json


def evaluate(
    models: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    tasks: str | Sequence[str] | None = None,
    text: PathLike | None = None,
    qa: PathLike | None = None,
    lengths: str | Sequence[int] | None = None,
    distractors: str | Sequence[int] | None = None,
    samples: int | None = None,
    seed: int = 0,
    prompt: str | None = None,
    baseline: PathLike | None = None,
    batch_size: int | None = None,
    load_in_4bit: bool = False,
    ablation: bool = True,
    overwrite: bool = False,
) -> EvaluationResult:
    """Measure causal models on identical examples, and write `results.json` and `report.html`.

    The same call again goes on after an interruption.

    Args:
        models: Hub ids or folders.
        out: The folder to write.
        tasks: Some of perplexity, needles, qa, attention, outliers, quantization and icl. All by default.
        text: Plain text for perplexity, outliers and quantization. A short packaged text by default.
        qa: SQuAD JSON, or rows with question, context and answers. Generated questions by default.
        lengths: Context lengths in tokens.
        distractors: The numbers of distractor passages for `qa`.
        samples: Examples in each cell of a task.
        seed: Seeds the examples.
        prompt: The prompt for `qa`. By default the one that the models were fine-tuned with.
        baseline: The model that the others are compared with. The first by default.
        batch_size: Sequences at once. It changes no result.
        load_in_4bit: Hold the weights in 4 bits, with bitsandbytes.
        ablation: Also measure each differential model with its second map off.
        overwrite: Replace an earlier evaluation, once the new one is whole.
    """
    given = [os.fspath(model) for model in ([models] if isinstance(models, str | os.PathLike) else models)]
    given = [os.fspath(baseline), *given] if baseline is not None else given
    distinct: dict[str, str] = {}
    for name in given:
        distinct.setdefault(os.path.realpath(name) if os.path.exists(name) else name, name)
    if not distinct:
        raise SettingsError("Give at least one model.")
    checkpoints = [open_checkpoint(name, any_family=True) for name in distinct.values()]
    plan = make_plan(
        checkpoints,
        tasks=tasks,
        text=text,
        qa=qa,
        lengths=lengths,
        distractors=distractors,
        samples=samples,
        seed=seed,
        prompt=prompt,
        batch_size=batch_size,
        load_in_4bit=load_in_4bit,
        ablation=ablation,
    )
    check_report_folder(target := Output.at(out), overwrite)
    if not any(task.name == "qa" for task in plan.tasks) and "qa" not in plan.overlap:
        for flag in [flag for flag, value in (("--distractors", distractors), ("--prompt", prompt)) if value]:
            logger.warning("%s has no effect without the qa task.", flag)
    plan.announce()
    return run_plan(plan, dict(zip(_short_names(checkpoints), checkpoints, strict=True)), target, overwrite)


def _short_names(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """Folders go by as few of their last parts as tell them apart, since results get shared."""
    parts = [(c.name,) if c.location.repo_id else c.location.folder.absolute().parts for c in checkpoints]
    for depth in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["/".join(path[-depth:]) for path in parts])) == len(parts):
            break
    return names


def check_report_folder(target: Output, overwrite: bool) -> None:
    if (target.path / CONFIG_FILE).exists() or run_command(target.path) in ("finetune", "retrofit"):
        raise OutputError(f"{target.path} holds a model or its training run. Give the report a folder of its own.")
    target.check(overwrite or Scores(target).any_exists())


def run_plan(
    plan: Plan,
    models: dict[str, Checkpoint],
    target: Output,
    overwrite: bool,
    extra_pairs: Sequence[tuple[str, str]] = (),
    restart_if_changed: bool = False,
) -> EvaluationResult:
    """The first of `models` is the baseline. `extra_pairs` are further comparisons, which lead the report."""
    home = Scores(target)
    with target.locked():
        check_report_folder(target, overwrite)
        prints = [[name, fingerprint(model, tokenizer=True)] for name, model in models.items()]
        examples = plan.fingerprints()
        asked = as_asked(plan.record() | {"dtype": None}, prints, examples)

        def identity(of: Plan) -> dict[str, Any]:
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
            results = _results(plan, models, scores, extra_pairs)
            with scores.output.staged({}, keep_run=True) as folder:
                write_object(folder / "results.json", results)
                (folder / "report.html").write_text(render_report(results), encoding="utf-8", errors="replace")
    verdicts = [comparison["verdict"] for comparison in results["comparisons"]]
    return EvaluationResult(target.path / "report.html", verdicts, results)


def _results(
    plan: Plan, models: dict[str, Checkpoint], scores: Scores, extra_pairs: Sequence[tuple[str, str]]
) -> dict[str, Any]:
    arms: list[Arm] = []
    outcomes: dict[str, dict[str, Any]] = {}
    descriptions = {}
    for index, (name, checkpoint) in enumerate(models.items()):
        own = [Arm(name, index, False, arms[0].name if index else None)]
        if plan.ablation and checkpoint.is_differential and any(task.ablated for task in plan.tasks):
            own.append(Arm(f"{name}, second map off", index, True, name))
        arms += own
        precision = precision_of(checkpoint, plan.dtype, plan.load_in_4bit)
        descriptions[name] = _measure(plan, checkpoint, own, scores, outcomes) | {"precision": precision}
        free_memory()

    by_precision: dict[str, list[str]] = {}
    for name, description in descriptions.items():
        by_precision.setdefault(description["precision"], []).append(name)
    precisions = [f"Scored in {precision}: {', '.join(names)}." for precision, names in by_precision.items()]
    context = {
        "settings": plan.record(),
        "examples": plan.fingerprints(),
        "overlap": plan.overlap,
        "notes": [*precisions, *plan.notes, *scores.doubts()],
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "versions": library_versions(),
        "models": descriptions,
    }
    return finite_or_null(assemble(arms, plan.tasks, outcomes, extra_pairs) | context)


@torch.no_grad()
def _measure(
    plan: Plan, checkpoint: Checkpoint, arms: list[Arm], scores: Scores, outcomes: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    """Fill in the outcomes of one model's arms, and describe it. It is loaded only if something is left to do."""
    loading = (plan.dtype, plan.load_in_4bit, plan.batch_size, scores.output.scratch())
    subject = cache(partial(Subject.load, checkpoint, *loading))

    def run(task: Task, arm: Arm) -> dict[str, Any]:
        started = time.perf_counter()
        try:
            with subject().second_map_off() if arm.ablated else nullcontext():
                outcome = task.run(subject())
        except NotProbeable as reason:
            outcome = Outcome(note=f"Not measured: {reason}.")
        logger.info("%s: %s took %.0f s. %s", arm.name, task.name, time.perf_counter() - started, outcome.note or "")
        return asdict(outcome)

    try:
        for arm in arms:
            outcomes[arm.name] = {
                task.name: scores.kept(arm.model, task.name, arm.ablated, partial(run, task, arm))
                for task in plan.tasks
                if task.ablated or not arm.ablated
            }
        length = min(plan.settings.lengths)
        return scores.kept(arms[0].model, "costs", False, lambda: describe(subject(), checkpoint, length))
    except torch.OutOfMemoryError as error:
        raise SettingsError(
            f"Out of memory while evaluating {checkpoint.name}. Lower --lengths; "
            "`diffattn evaluate` also has --batch-size and --load-in-4bit."
        ) from error
