"""Adds to the plan of an experiment what its verdict is taken on, and which examples choose the rates."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from diffattn.conversion.collapsing.calibration import MOST_EXAMPLES
from diffattn.data.encoding import Encoder
from diffattn.data.held_out import HeldOutData
from diffattn.data.overlap import TrainedOn
from diffattn.errors import DataError
from diffattn.evaluation.comparison import fewest_units, headline_level
from diffattn.evaluation.metrics import read_metric
from diffattn.evaluation.own_rows import as_given, held_out_rows
from diffattn.evaluation.tasks.perplexity import HeldOut
from diffattn.planning.arms import check_folders
from diffattn.planning.resolved import Resolved, Situation
from diffattn.planning.scoring import choose_tasks, stored_defaults, task_names, with_scoring
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe
from diffattn_settings.commands import Comparing, Evaluating, Measuring
from diffattn_settings.declaring import values_of

_FEWEST_CHOOSING = 2
_REREAD = (
    "This run began with another reading of its data, so its models may have been taught differently. They may have "
    "seen any part of that data, so none of it is scored."
)


def measuring_of(options: Comparing, recipe: Recipe) -> Evaluating:
    return Evaluating(**values_of(options, Measuring), seed=recipe.seed, prompt=recipe.prompt)


def with_verdict(
    resolved: Resolved, models: Sequence[Checkpoint], options: Evaluating, situation: Situation
) -> Resolved:
    """`models` size the examples."""
    plan, data = resolved.plan, list(resolved.data.values())
    choosing = tested = resolved.held_out
    if any(len(arm.trained.rates) > 1 for arm in plan.trained_arms):
        choosing, tested = situation.ranks.first(lambda: _divided(resolved, options, situation))
    held_out = HeldOut(tested.examples(), sum(tested.overlaps))
    scored = {tuple(example.ids) for example in held_out.examples}
    rows = held_out_rows([row for ids, row in tested.records.items() if ids in scored], data[0].held_out_forms)
    metric = read_metric(options.metric)
    if metric and metric.function and options.test is None and resolved.sources:
        rows = as_given(rows, resolved.sources)
    trained_on = sum((own.trained_on for own in data), TrainedOn.by(models))
    if choosing is not tested and options.test is not None:  # Rows that choose a rate are no test either.
        marking = (plan.trained_arms[0].trained.recipe.prompt, Encoder(models[0].tokenizer))
        trained_on += situation.ranks.first(
            lambda: choosing.as_trained_on(*marking, situation.scratch / "choosing.hashes")
        )
    defaults = stored_defaults(plan, situation.stored)
    is_unscored = any(arm.trained.saw_held_out for arm in plan.trained_arms) and not data[0].has_eval_data
    lost_its_questions = is_unscored and not options.qa and any(report.questions for report in data[0].reports)
    has_one_size = len({arm.size for arm in plan.arms}) == 1  # Sizes are compared by their held-out losses.
    only_test = options.test is not None and not task_names(options) and has_one_size
    left_out = ["qa"] * lost_its_questions + [held_out.name] * only_test
    suite = choose_tasks(models, options, trained_on, held_out, rows, defaults, left_out)
    notes = [*suite.notes, _REREAD] if any(arm.trained.saw_held_out for arm in plan.trained_arms) else suite.notes
    suite = replace(suite, notes=notes, training_texts=data[0].some_texts(models[0].tokenizer, MOST_EXAMPLES))
    plan = with_scoring(plan, suite, models, options, situation.stored)
    check_folders(plan)
    return replace(resolved, plan=plan, held_out=choosing, suite=suite)


def _divided(resolved: Resolved, options: Evaluating, situation: Situation) -> tuple[HeldOutData, HeldOutData]:
    """Those that choose the rates, and those for the verdict, which gets every second one or as many as it needs."""
    held_out, plan = resolved.held_out, resolved.plan
    examples = held_out.distinct()
    metric = read_metric(options.metric)
    has_other_rows = options.qa or options.test is not None or (metric and metric.is_lm_eval)
    needed = 0 if has_other_rows else fewest_units(headline_level(len(plan.deciding)))
    if len(examples) < needed + _FEWEST_CHOOSING:
        has_begun = any(len(arm.trained.rates) > 1 for arm in situation.stored.trained_arms)
        if len(examples) < _FEWEST_CHOOSING or not has_begun:
            raise DataError(
                f"Choosing among rates takes {_FEWEST_CHOOSING} held-out examples, and the verdict {needed} others, "
                f"but there are {len(examples)} in all. Give a single --lr, or --eval-data, or hold out more: "
                "that is a twentieth of the data, up to `held_out_examples`."
            )
        needed = 0
    choosing = set(examples[::2][: len(examples) - needed])
    settings, folder = next(iter(resolved.data.values())).index.settings, Path(tempfile.mkdtemp(dir=situation.scratch))
    return (
        held_out.part(choosing, folder / "choosing.tokens", settings.pack_len, settings.pack),
        held_out.part(set(examples) - choosing, folder / "tested.tokens", settings.pack_len, settings.pack),
    )
