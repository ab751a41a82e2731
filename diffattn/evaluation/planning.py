"""Checks an evaluation's input and builds its examples, before any model is loaded."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from diffattn.core.interface import read_list
from diffattn.data.encoding import Encoder
from diffattn.data.forms import Reading
from diffattn.data.overlap import TrainedOn, has_all_hashes, knows_its_pages
from diffattn.data.records import Question
from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError
from diffattn.evaluation.settings import Settings, Task
from diffattn.evaluation.tasks.attention import Attention
from diffattn.evaluation.tasks.icl import ICL
from diffattn.evaluation.tasks.needles import Needles
from diffattn.evaluation.tasks.numerics import Outliers, Quantization
from diffattn.evaluation.tasks.perplexity import HeldOut, Perplexity
from diffattn.evaluation.tasks.qa import POSITIONS, QA, USUAL_DISTRACTORS, request_size
from diffattn.weights.inference import scoring_dtype
from diffattn.weights.loading import require_bitsandbytes
from diffattn.weights.model import Checkpoint
from diffattn.weights.tensors import dtype_name
from diffattn_settings.commands import Evaluating
from diffattn_settings.recipe import DEFAULT_PROMPT
from diffattn_settings.values import Distractors, Length, check_prompt

logger = logging.getLogger(__name__)

MAX_SAMPLES = 10_000
TASKS: dict[str, type[Task]] = {t.name: t for t in (Perplexity, Needles, QA, Attention, Outliers, Quantization, ICL)}


@dataclass(frozen=True)
class EvaluationPlan:
    settings: Settings
    tasks: list[Task]
    dtype: torch.dtype
    options: Evaluating
    notes: list[str]  # where the examples are not what was asked for
    overlap: dict[str, int]  # by task, the examples that were left out because a model was trained on them
    training_texts: Sequence[str] = ()  # to fit a collapsed model on; without them, general text serves

    def without_held_out(self) -> "EvaluationPlan":
        """Without the tasks whose examples were held out of the training data."""
        kinds = (HeldOut, QA) if self.settings.questions and not self.settings.qa else HeldOut
        return replace(self, tasks=[task for task in self.tasks if not isinstance(task, kinds)])

    def note(self, *more: str) -> None:
        """Warn of something now, and again in the report."""
        for words in more:
            logger.warning("%s", words)
        self.notes.extend(words for words in more if words not in self.notes)

    def record(self) -> dict[str, Any]:
        """Everything that decides the scores. Files are listed without their paths, since results get shared."""
        settings = self.settings
        questions = "held out from the training data" if settings.questions else None
        return {
            "lengths": settings.lengths,
            "samples": settings.samples,
            "seed": settings.seed,
            "prompt": settings.prompt,
            "distractors": settings.distractors,
            "text": settings.text and Path(settings.text).name,
            "qa": Path(settings.qa).name if settings.qa else questions,
            "as_is": settings.as_is,
            "dtype": dtype_name(self.dtype),
            "load_in_4bit": self.options.load_in_4bit,
            "tasks": [task.name for task in self.tasks],
            "ablation": self.options.ablation,
        }

    def fingerprints(self) -> dict[str, str]:
        return {task.name: task.fingerprint for task in self.tasks}


def plan_evaluation(
    models: Sequence[Checkpoint],
    options: Evaluating,
    trained_on: TrainedOn | None = None,
    held_out: HeldOut | None = None,
    questions: Sequence[Question] = (),
) -> EvaluationPlan:
    """The first model is the baseline, whose tokenizer sizes the examples.

    `trained_on`, `held_out` and the held-out `questions` come from an experiment that is yet to make some of the
    models. It has no flag for the distractors, so they rise to four times the passages of its training.
    """
    names = task_names(options)
    for flag, value in (("--samples", options.samples), ("--batch-size", options.batch_size)):
        if value is not None and not 1 <= value <= MAX_SAMPLES:
            raise SettingsError(f"{flag} must be from 1 to {MAX_SAMPLES:,}.")
    if options.load_in_4bit:
        require_bitsandbytes()

    settings = _settings(models, options, trained_on or TrainedOn.by(models))
    encoder = Encoder(models[0].tokenizer, rows=models[0].vocabulary)
    context = min(model.context for model in models)
    fitting = [row for row in questions if request_size(row, settings.prompt, encoder) <= context]
    if any(row.answers for row in fitting):
        settings = replace(settings, questions=fitting)
    is_rising = held_out is not None and bool(options.qa or settings.questions)
    if is_rising:
        passages = max(round(fmean([len(row.passages) for row in questions] or [1])), 2)
        settings = replace(settings, distractors=[0, passages - 1, 2 * passages - 1, 4 * passages - 1])
    built: list[Task] = [held_out] if held_out else []
    built += [task(settings, encoder) for name, task in TASKS.items() if name in names]
    for task in built:
        if isinstance(task, QA) and is_rising and not options.as_is:
            task.keep_within(context, encoder)
    usable = [task for task in built if task.examples]
    for model in models:
        _check_fits(model, models[0], usable, settings)
    notes = [note for task in built for note in task.notes]
    notes += [f"The {task.name} task has no examples left." for task in built if task.overlap and not task.examples]
    lacks_pages = options.documents is not None and not all(map(knows_its_pages, models))
    if (options.text or options.qa) and (lacks_pages or not all(map(has_all_hashes, models))):
        notes.append("Some of the fine-tuning data is not on record, so overlap with it was not checked.")
    overlap = {task.name: task.overlap for task in built if task.overlap}
    return EvaluationPlan(settings, usable, scoring_dtype(models), options, notes, overlap)


def task_names(options: Evaluating) -> set[str]:
    given = TASKS if options.tasks is None else options.tasks
    names = [name.lower() for name in read_list(given, str, "--tasks", f"some of {', '.join(TASKS)}")]
    for name in names:
        if name not in TASKS:
            raise SettingsError(f"There is no task {name!r}. The tasks are {', '.join(TASKS)}.")
    on_text = {name for name, task in TASKS.items() if task.counts_tokens}
    for flag, path, readers in (("--qa", options.qa, {"qa"}), ("--text", options.text, on_text)):
        if path is not None and not readers & set(names):
            raise SettingsError(f"No chosen task reads {flag}. Add {' or '.join(sorted(readers))} to --tasks.")
    if options.as_is and (options.qa is None or options.distractors is not None):
        raise SettingsError("--as-is asks the rows of --qa as they stand. Give --qa, and leave out --distractors.")
    return set(names)


def _settings(models: Sequence[Checkpoint], options: Evaluating, trained_on: TrainedOn) -> Settings:
    on_cpu = Hardware.detect().on_cpu
    shortest = min(models, key=lambda model: model.context)
    if options.lengths is None:
        usual = (512, 1024) if on_cpu else (1024, 4096)
        lengths = sorted({min(length, shortest.context) for length in usual})
    else:
        lengths = sorted(read_list(options.lengths, Length, "--lengths", "whole numbers of at least 16"))
    if max(lengths) > shortest.context:
        raise SettingsError(
            f"--lengths asks for {max(lengths)} tokens, and the context of {shortest.name} is {shortest.context}."
        )
    distractors = USUAL_DISTRACTORS if options.distractors is None else options.distractors
    most_questions = len(POSITIONS) * options.samples if options.samples else Settings.most_questions
    return Settings(
        lengths=lengths,
        samples=options.samples or (4 if on_cpu else 20),
        seed=options.seed,
        prompt=_prompt(options.prompt, models),
        distractors=sorted(read_list(distractors, Distractors, "--distractors", "whole numbers from 0 to 10,000")),
        text=None if options.text is None else os.fspath(options.text),
        qa=None if options.qa is None else os.fspath(options.qa),
        trained_on=trained_on,
        reading=Reading.of(options),
        as_is=options.as_is,
        most_questions=MAX_SAMPLES if options.as_is else most_questions,
    )


def _check_fits(checkpoint: Checkpoint, baseline: Checkpoint, tasks: list[Task], settings: Settings) -> None:
    encoder = Encoder(checkpoint.tokenizer, rows=checkpoint.vocabulary)
    per_token = [task.name for task in tasks if task.counts_tokens]
    if per_token:
        first = Encoder(baseline.tokenizer)
        sample = settings.corpus[:100_000]
        if encoder.bos + encoder.tokens(sample) != first.bos + first.tokens(sample):
            others = ",".join(name for name, task in TASKS.items() if not task.counts_tokens)
            raise SettingsError(
                f"{checkpoint.name} and {baseline.name} have different tokenizers, so {', '.join(per_token)} "
                f"cannot be compared. Use --tasks {others}."
            )
    for task in tasks:
        needed = max(task.sizes(encoder))
        if needed > checkpoint.context:
            is_bare = settings.as_is or 0 in settings.distractors
            of_questions = "Shorten the rows" if is_bare else "Lower --distractors"
            cure = of_questions if task.name == "qa" else "Lower --lengths"
            raise SettingsError(
                f"The {task.name} task needs {needed} tokens, and the context of {checkpoint.name} is "
                f"{checkpoint.context}. {cure}."
            )


def _prompt(given: str | None, checkpoints: Sequence[Checkpoint]) -> str:
    """The prompt that was given, or else the one that the models were fine-tuned with."""
    if given is None:
        steps = [step for checkpoint in checkpoints for step in checkpoint.record.get("steps", [])]
        trained = {step["recipe"]["prompt"] for step in steps if "recipe" in step}
        if len(trained) > 1:
            raise SettingsError("The models were fine-tuned with different prompts. Choose one for all with --prompt.")
        given = trained.pop() if trained else DEFAULT_PROMPT
    try:
        return check_prompt(given)
    except ValueError as error:
        raise SettingsError(f"--prompt: {error}.") from None
