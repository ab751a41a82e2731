"""Evaluation from end to end: plan, measure one model at a time, compare, report."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from diffattn.core.interface import takes
from diffattn.devices.hardware import Hardware
from diffattn.devices.ranks import Ranks
from diffattn.errors import OutputError, SettingsError
from diffattn.evaluation.advice import COLLAPSE_DATA_FILE, advise, to_ship
from diffattn.evaluation.answers import answer_rows, write_answers
from diffattn.evaluation.measuring import COSTS, Scores, measure
from diffattn.evaluation.planning import EvaluationPlan, plan_evaluation
from diffattn.evaluation.report import render_report
from diffattn.evaluation.results import COLLAPSED, OFF, Arm, Pair, Results, assemble, finite_or_null
from diffattn.evaluation.tables import HasResults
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
from diffattn.weights.opening import listed, open_several, short_names
from diffattn.weights.tensors import dtype_name
from diffattn.weights.training_log import LOG_FILE, read_curves
from diffattn_settings.commands import Evaluate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationResult(HasResults):
    report: Path
    verdicts: list[str]  # a sentence for each comparison
    results: Results
    next_step: str = ""  # the answer, and which model to ship, with the command
    answers: list[dict[str, Any]] = field(default_factory=list)  # each question of `qa`, with the models' replies


@takes(Evaluate)
def evaluate(options: Evaluate) -> EvaluationResult:
    """Measure causal models on identical examples, and write `results.json` and `report.html`.

    The same call again goes on after an interruption.
    """
    models = open_several([options.baseline, *listed(options.models)], options.tokenizer, options.base)
    for model in models:
        if options.load_in_4bit and isinstance(model, Loaded):
            raise SettingsError(f"load_in_4bit applies to folders and Hub ids, and {model.name} is measured as it is.")
    plan = plan_evaluation(models, options)
    plan.note(*plan.notes)
    plan.settings.reading.check_all_was_used()
    output = Output.at(options.out, options.overwrite, command="evaluate")
    holds_model = (output.path / CONFIG_FILE).exists() or checkpoint_folders(output.path)
    if holds_model or output.holds not in (None, "evaluate"):
        raise OutputError(f"{output.path} holds a model or its training run. Give the report a folder of its own.")
    if not any(task.name == "qa" for task in plan.tasks) and "qa" not in plan.overlap:
        for name in ("distractors", "prompt"):
            if getattr(options, name):
                logger.warning("--%s has no effect without the qa task.", name)

    names = short_names(models)
    arms = [Arm(name, model, None if name == names[0] else names[0]) for name, model in zip(names, models, strict=True)]
    ranks = Ranks.join() if options.all_ranks else Ranks()
    inputs = ranks.first(lambda: _inputs(plan, arms))
    step = Step(ITSELF, inputs)
    with Run.locked(output, ranks, inputs) as run, run.doing([step], models) as run:
        return Evaluation.of(run, step, plan, arms).publish()


def _inputs(plan: EvaluationPlan, arms: list[Arm]) -> Inputs:
    return {
        "settings": {key: value for key, value in plan.record().items() if key != "dtype"},
        "models": [[arm.name, with_tokenizer(arm.model)] for arm in arms],
        "examples": plan.fingerprints(),
    }


@dataclass(frozen=True)
class Evaluation:
    """All ranks make the same calls."""

    scores: Scores
    arms: list[Arm]
    results: Results
    answers: list[dict[str, Any]]  # the user's rows, which stay out of the results

    @classmethod
    def of(cls, run: Run, step: Step, plan: EvaluationPlan, arms: list[Arm], pairs: Sequence[Pair] = ()) -> Self:
        """Measure what has no stored score. The first arm is the baseline, and `pairs` are further comparisons."""
        inputs = step.inputs or run.ranks.first(lambda: _inputs(plan, arms))
        plan = replace(plan, dtype=run.ranks.first(lambda: _dtype(run.folder(step), inputs, plan.dtype)))
        step = replace(step, inputs=inputs, defaults={"dtype": dtype_name(plan.dtype)})
        run.keep_progress(step)
        scores = Scores(run, step, plan)
        ablated = [arm for arm in arms if not arm.repeats and any(task.ablated for task in plan.tasks)]
        if plan.options.ablation:
            arms = arms + [arm.in_form(OFF) for arm in ablated if arm.model.is_differential or arm.model.is_diffllama]
        found = cls._measured(scores, arms, pairs)
        shipped = to_ship(found.results)[0] if plan.options.ablation and found.results["headline"] else None
        can_collapse = [arm for arm in ablated if arm.model.is_differential and not isinstance(arm.model, Loaded)]
        collapsed = [arm.in_form(COLLAPSED) for arm in can_collapse if plan.options.collapse or arm.name == shipped]
        return cls._measured(scores, arms + collapsed, pairs) if collapsed else found

    @classmethod
    def _measured(cls, scores: Scores, arms: list[Arm], pairs: Sequence[Pair]) -> Self:
        plan = scores.plan
        outcomes = measure(arms, scores)
        described = {arm.name: outcomes[arm.name].pop(COSTS) | _facts(arm, plan) for arm in arms if arm.form != OFF}
        models = {arm.name: described.pop(arm.name) for arm in arms if not arm.form}
        precisions = ", or in ".join(dict.fromkeys(model["precision"] for model in models.values()))
        replies = {name: found["qa"]["details"].pop("answers") for name, found in outcomes.items() if "qa" in found}
        measured = {
            "settings": plan.record(),
            "examples": plan.fingerprints(),
            "overlap": plan.overlap,
            "notes": [f"Scored in {precisions}.", *plan.notes],
            "device": Hardware.detect().name,
            "versions": library_versions(),
            "models": models,
            "collapsed": described,
            "outcomes": outcomes,
        }
        results = finite_or_null(assemble(arms, plan.tasks, measured, pairs))
        first_seeds = [name for name in replies if name in models and name in results["seeds"]]
        listed = {name: [row["prediction"] for row in replies[name]] for name in first_seeds}
        rivals = {name for pair in results["headline"]["pairs"] for name in pair} if results["headline"] else set()
        questions = next((task.questions() for task in plan.tasks if isinstance(task, QA)), [])
        return cls(scores, arms, results, answer_rows(questions, listed, rivals))

    def publish(self, files: dict[str, str] | None = None) -> EvaluationResult:
        """Write the report, with these further `files` beside it."""
        run, step, results = self.scores.run, self.scores.step, self.results
        report = run.final_folder(step)
        stored = [arm for arm in self.arms if not isinstance(arm.model, Loaded)]
        places = {arm.name: run.final_place(arm.model) or arm.model.name for arm in stored}
        shown = {name: _shown(place) for name, place in places.items()}
        results["advice"] = advise(results, shown, _shown(str(report)))
        run.ranks.first(lambda: self._write(files or {}))
        verdicts = [comparison["verdict"] for comparison in results["comparisons"]]
        next_step = "{answer} {next_step}\n  {command}".format_map(advise(results, places, str(report))).rstrip()
        return EvaluationResult(report / "report.html", verdicts, results, next_step, self.answers)

    def _write(self, files: dict[str, str]) -> None:
        files = files | {"report.html": render_report(self.results)}
        if COLLAPSE_DATA_FILE in self.results["advice"]["command"]:
            texts = self.scores.plan.training_texts
            files[COLLAPSE_DATA_FILE] = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        with self.scores.run.writing(self.scores.step, {}) as folder:
            write_object(folder / "results.json", self.results)
            for name, content in files.items():
                (folder / name).write_text(content, encoding="utf-8", errors="replace")
            if self.answers:
                write_answers(self.answers, folder)


def _dtype(folder: Path, inputs: Inputs, usual: torch.dtype) -> torch.dtype:
    """The same models keep the dtype of their stored scores, which may have been chosen on another machine."""
    saved = read_state(folder)
    if saved.get("inputs", {}).get("models") == inputs["models"]:
        return getattr(torch, saved["defaults"]["dtype"])
    return usual


def _facts(arm: Arm, plan: EvaluationPlan) -> dict[str, Any]:
    model = arm.model
    curves = {}
    if LOG_FILE in model.origin.files and not arm.form:
        model.origin.fetch([LOG_FILE])
        curves = read_curves(model.origin.folder)
    return {
        "precision": precision_of(model, plan.dtype, plan.options.load_in_4bit),
        "tuned": model.last_finetune is not None,
        "curves": {key: curves[key] for key in ("loss", "eval_loss", "grad_norm", "lambda") if key in curves},
    }


def _shown(place: str) -> str:
    """Results get shared, so they name a folder from the working directory, or else by the end of its path."""
    path = Path(place)
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return str(Path(*path.parts[-2:])) if path.is_absolute() or ".." in path.parts else place
