"""Builds the examples on which models are scored, before any model is loaded."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from diffattn.core.interface import read_list
from diffattn.data.encoding import Encoder
from diffattn.data.forms import Reading
from diffattn.data.overlap import TrainedOn, has_all_hashes, knows_its_pages
from diffattn.data.records import Question
from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError
from diffattn.evaluation.metrics import read_metric
from diffattn.evaluation.own_rows import HELD_OUT_ROWS, OwnRows
from diffattn.evaluation.settings import Settings, Suite, Task
from diffattn.evaluation.tasks.attention import Attention
from diffattn.evaluation.tasks.icl import ICL
from diffattn.evaluation.tasks.needles import Needles
from diffattn.evaluation.tasks.numerics import Outliers, Quantization
from diffattn.evaluation.tasks.own_test import TEST
from diffattn.evaluation.tasks.perplexity import HeldOut, Perplexity
from diffattn.evaluation.tasks.qa import POSITIONS, QA, USUAL_DISTRACTORS, request_of
from diffattn.planning.deciding import check_classifier, own_measures, own_tasks, with_measure
from diffattn.runs.fingerprints import tokenizer_digest
from diffattn.runs.plan import Plan, Scoring
from diffattn.weights.inference import scores_in_4_bits, scoring_dtype
from diffattn.weights.loaded import Loaded
from diffattn.weights.loading import require_bitsandbytes
from diffattn.weights.model import Checkpoint
from diffattn.weights.tensors import dtype_name
from diffattn.weights.unborn import Unborn
from diffattn_settings.commands import Evaluating
from diffattn_settings.recipe import DEFAULT_PROMPT
from diffattn_settings.values import Distractors, Length, check_prompt

MAX_SAMPLES = 10_000
TASKS: dict[str, type[Task]] = {t.name: t for t in (Perplexity, Needles, QA, Attention, Outliers, Quantization, ICL)}


def stored_defaults(plan: Plan, stored: Plan) -> dict[str, Any]:
    """The same models keep those of their stored scores, which may have been chosen on another machine."""
    then, now = ({origin.fingerprint for arm in one.arms for origin in arm.origins} for one in (stored, plan))
    return stored.scoring_defaults if then == now else {}


def with_scoring(plan: Plan, suite: Suite, models: Sequence[Checkpoint], options: Evaluating, stored: Plan) -> Plan:
    """Files are named without their paths, since results get shared."""
    settings, metric = suite.settings, read_metric(options.metric)
    if metric and not suite.measure:
        raise SettingsError(f"There are no rows for the metric {metric.name}. Give some as --test.")
    dtype = stored_defaults(plan, stored).get("dtype") or dtype_name(scoring_dtype(models))
    must_quantize = any(scores_in_4_bits(models[0], arm.trained.recipe) for arm in plan.trained_arms)
    four_bit = stored_defaults(plan, stored).get("load_in_4bit", must_quantize)
    held_out_questions = HELD_OUT_ROWS if settings.questions else None
    scoring = Scoring(
        lengths=settings.lengths,
        samples=settings.samples,
        seed=settings.seed,
        prompt=settings.prompt,
        distractors=settings.distractors,
        text=settings.text and Path(settings.text).name,
        qa=Path(settings.qa).name if settings.qa else held_out_questions,
        as_is=settings.as_is,
        dtype=dtype,
        load_in_4bit=options.load_in_4bit or four_bit,
        tasks=[task.name for task in suite.tasks],
        ablation=options.ablation,
        collapse=options.collapse,
        examples={task.name: task.fingerprint for task in suite.tasks},
        test=suite.test,
        metric=metric.name if metric else None,
    )
    defaults = {name: getattr(scoring, name) for name in ("lengths", "samples") if getattr(options, name) is None}
    plan = replace(
        plan,
        scoring=scoring,
        scoring_defaults=defaults | {"dtype": dtype, "load_in_4bit": four_bit},
        own_measures=own_measures(suite),
    )
    return replace(plan, measure=suite.measure, reason=suite.reason) if plan.deciding else plan


def choose_tasks(
    models: Sequence[Checkpoint],
    options: Evaluating,
    trained_on: TrainedOn | None = None,
    held_out: HeldOut | None = None,
    held_rows: OwnRows | None = None,
    defaults: Mapping[str, Any] | None = None,
    left_out: Collection[str] = (),
) -> Suite:
    """The first model is the baseline, whose tokenizer sizes the examples.

    `trained_on`, `held_out` and the `held_rows` behind it come from an experiment that is yet to make some of the
    models. It has no flag for the distractors, so they rise to four times the passages of its training.
    """
    classifiers = [model for model in models if model.is_classifier]
    names = set() if classifiers and options.tasks is None else task_names(options) - set(left_out)
    metric = read_metric(options.metric)
    questions = [row.record for row in held_rows.rows if isinstance(row.record, Question)] if held_rows else []
    for flag, value in (("--samples", options.samples), ("--batch-size", options.batch_size)):
        if value is not None and not 1 <= value <= MAX_SAMPLES:
            raise SettingsError(f"{flag} must be from 1 to {MAX_SAMPLES:,}.")
    if options.load_in_4bit:
        require_bitsandbytes()

    settings = _settings(models, options, trained_on or TrainedOn.by(models), defaults or {})
    encoder = Encoder(models[0].tokenizer, rows=models[0].vocabulary)
    context = min(model.context for model in models)
    fitting = [row for row in questions if request_of(row, settings.prompt, encoder).size(encoder) <= context]
    if any(row.answers for row in fitting):
        settings = replace(settings, questions=fitting)
    is_rising = held_out is not None and bool(options.qa or settings.questions)
    if is_rising:
        passages = max(round(fmean([len(row.passages) for row in questions] or [1])), 2)
        settings = replace(settings, distractors=[0, passages - 1, 2 * passages - 1, 4 * passages - 1])
    built = own_tasks(options, metric, held_rows, names, settings, encoder, context)
    built += [held_out] if held_out and held_out.name not in left_out else []
    built += [task(settings, encoder) for name, task in TASKS.items() if name in names]
    for task in built:
        if isinstance(task, QA) and is_rising and not options.as_is:
            task.keep_within(context, encoder)
    usable = [task for task in built if task.examples]
    for model in classifiers:
        check_classifier(model, usable)
    tokens = max(_tokens_if_they_fit(model, models[0], usable, settings) for model in _unlike(models))
    notes = [note for task in built for note in task.notes]
    notes += [f"The {task.name} task has no examples left." for task in built if task.overlap and not task.examples]
    lacks_pages = options.documents is not None and not all(map(knows_its_pages, models))
    if (options.text or options.qa or options.test is not None) and (
        lacks_pages or not all(map(has_all_hashes, models))
    ):
        notes.append("Some of the fine-tuning data is not on record, so overlap with it was not checked.")
    overlap = {task.name: task.overlap for task in built if task.overlap}
    return with_measure(Suite(settings, usable, notes, overlap, options.batch_size, tokens=tokens), metric)


def _unlike(models: Sequence[Checkpoint]) -> list[Checkpoint]:
    """The first of those that read the examples in the same way."""
    found: dict[Any, Checkpoint] = {}
    for model in models:
        tokenizer = id(model.tokenizer) if isinstance(model, Loaded | Unborn) else tokenizer_digest(model)
        found.setdefault((tokenizer, model.context, model.vocabulary), model)
    return list(found.values())


def task_names(options: Evaluating) -> set[str]:
    given, metric = TASKS if options.tasks is None else options.tasks, read_metric(options.metric)
    names = [name.lower() for name in read_list(given or "none", str, "--tasks", f"some of {', '.join(TASKS)}")]
    names = [] if names == ["none"] else names
    if not (names or options.test is not None or metric):
        raise SettingsError(f"--tasks takes some of {', '.join(TASKS)}. It may be empty only with --test or --metric.")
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


def _settings(
    models: Sequence[Checkpoint], options: Evaluating, trained_on: TrainedOn, defaults: Mapping[str, Any]
) -> Settings:
    on_cpu = Hardware.detect().on_cpu
    shortest = min(models, key=lambda model: model.context)
    if options.lengths is None:
        usual = defaults.get("lengths") or ((512, 1024) if on_cpu else (1024, 4096))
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
        samples=options.samples or defaults.get("samples") or (4 if on_cpu else 20),
        seed=options.seed,
        prompt=_prompt(options.prompt, models),
        distractors=sorted(read_list(distractors, Distractors, "--distractors", "whole numbers from 0 to 10,000")),
        text=None if options.text is None else os.fspath(options.text),
        qa=None if options.qa is None else os.fspath(options.qa),
        trained_on=trained_on,
        reading=Reading.of(options),
        as_is=options.as_is,
        most_questions=MAX_SAMPLES if options.as_is else most_questions,
        has_test=options.test is not None,
    )


def _tokens_if_they_fit(checkpoint: Checkpoint, baseline: Checkpoint, tasks: list[Task], settings: Settings) -> int:
    encoder = Encoder(checkpoint.tokenizer, rows=checkpoint.vocabulary)
    per_token = [task.name for task in tasks if task.counts_tokens]
    if per_token:
        first = Encoder(baseline.tokenizer)
        sample = settings.corpus[:100_000]
        if encoder.bos + encoder.tokens(sample) != first.bos + first.tokens(sample):
            others = ",".join(name for name, task in TASKS.items() if not task.counts_tokens)
            cure = "Give another --metric" if TEST in per_token else f"Use --tasks {others}"
            raise SettingsError(
                f"{checkpoint.name} and {baseline.name} have different tokenizers, so {', '.join(per_token)} "
                f"cannot be compared. {cure}."
            )
    sizes = [task.sizes(encoder) for task in tasks]
    for task, needed in zip(tasks, map(max, sizes), strict=True):
        if needed > checkpoint.context and not task.cuts_to_fit:
            is_bare = settings.as_is or 0 in settings.distractors or task.name == TEST
            of_rows = "Shorten the rows" if is_bare else "Lower --distractors"
            cure = of_rows if task.name in ("qa", TEST) else "Lower --lengths"
            raise SettingsError(
                f"The {task.name} task needs {needed} tokens, and the context of {checkpoint.name} is "
                f"{checkpoint.context}. {cure}."
            )
    return sum(map(sum, sizes))


def _prompt(given: str | None, checkpoints: Sequence[Checkpoint]) -> str:
    """The prompt that was given, or else the one that the models were fine-tuned with."""
    if given is None:
        trained = {entry["recipe"]["prompt"] for model in checkpoints for entry in model.history if "recipe" in entry}
        if len(trained) > 1:
            raise SettingsError("The models were fine-tuned with different prompts. Choose one for all with --prompt.")
        given = trained.pop() if trained else DEFAULT_PROMPT
    try:
        return check_prompt(given)
    except ValueError as error:
        raise SettingsError(f"--prompt: {error}.") from None
