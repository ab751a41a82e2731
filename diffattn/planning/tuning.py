"""Decides the recipes and prepares the data of the arms that `finetune` and `retrofit` train."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from diffattn.data.drafts import PAGE_DISTRACTORS
from diffattn.data.encoding import Encoder
from diffattn.data.held_out import HeldOutData
from diffattn.data.overlap import TrainedOn
from diffattn.data.prepared import DataSettings, Prepared
from diffattn.data.preparing import Preparation
from diffattn.data.sources import Sources
from diffattn.devices.hardware import Hardware
from diffattn.errors import CheckpointError
from diffattn.planning.arms import AskedArm, as_begun, given_settings
from diffattn.planning.batching import pack_len_for
from diffattn.planning.defaults import complete, fitted_to, longest_that_fits
from diffattn.planning.effects import idle_for_data, idle_for_model, refuse_idle
from diffattn.planning.refusals import check_can_run, check_recipe_fits
from diffattn.planning.resolved import Situation
from diffattn.runs.fingerprints import tokenizer_digest
from diffattn.runs.plan import Data, Match, TrainingPlan
from diffattn.runs.state import DATA_FOLDER
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import SETTINGS, Recipe

logger = logging.getLogger(__name__)

_DRY_RUN_TOKENS = 1_000_000


@dataclass(frozen=True)
class Wanted:
    """An arm with its model, before any default is decided."""

    asked: AskedArm
    model: Checkpoint  # as it starts
    begun: TrainingPlan | None  # from the stored plan, if it stands
    match: Match | None = None

    @property
    def recipe(self) -> Recipe:
        return as_begun(self.asked, self.begun)


@dataclass(frozen=True)
class Tuning:
    trainings: list[TrainingPlan]  # one for each arm, still without its trials
    data: list[Data]
    prepared: dict[str, Prepared]  # by folder

    def held_out(self, models: Sequence[Checkpoint], situation: Situation) -> HeldOutData:
        """Those of the first data that none of the `models` has seen, and that no arm will."""
        first, *others = self.prepared.values()
        if any(training.saw_held_out for training in self.trainings) and not first.has_eval_data:
            return HeldOutData(overlaps=[0] * len(first.reports))
        seen = sum((data.trained_on for data in others), TrainedOn.by(models))
        return situation.ranks.first(lambda: first.held_out(seen, Path(tempfile.mkdtemp(dir=situation.scratch))))


def checked_recipes(arms: Sequence[Wanted], sources: Sources) -> list[Recipe]:
    """With all the defaults that need no data."""
    hardware, recipes = Hardware.detect(), []
    for arm in arms:
        check_recipe_fits(arm.recipe, arm.model, arm.match)
        if arm.model.tokenizer is None:
            raise CheckpointError(
                f"{arm.model.name} has no tokenizer files, and fine-tuning needs them. Copy them there."
            )
        _ = arm.model.record  # a damaged one is refused now, and not after the training
        recipe = complete(arm.recipe, arm.model, hardware, generated=not sources.training)
        if sources.options.documents and "distractors" not in arm.asked.request.given:
            recipe = replace(recipe, distractors=PAGE_DISTRACTORS)
        recipes.append(recipe)
    # A control is meant to get the settings of the run that it matches, so it may have those that it cannot use.
    excused = ("lambda_lr", "norm_ramp") if arms[0].match else ()
    idle = [(arm.asked.request, idle_for_model(arm.asked.request, arm.model, sources, bool(arm.match))) for arm in arms]
    refuse_idle(idle, SETTINGS if all(arm.begun for arm in arms) else excused)
    for arm, recipe in zip(arms, recipes, strict=True):
        check_can_run(recipe, arm.model, hardware)
    return recipes


def plan_tuning(
    arms: Sequence[Wanted], recipes: Sequence[Recipe], sources: Sources, situation: Situation, asks_questions: bool
) -> Tuning:
    """Read the data, and fit the `recipes` to it."""
    model, tokenizer = arms[0].model, tokenizer_digest(arms[0].model)
    longest = _longest(arms, recipes, situation) if sources.training else None
    prepared: dict[str, Prepared] = {}
    trainings, idle = [], []
    for arm, recipe in zip(arms, recipes, strict=True):
        settings = _data_settings(arm, recipe, recipes, longest, sources, situation)
        preparation = Preparation(
            sources, settings, lambda: Encoder(model.tokenizer, model.vocabulary), tokenizer, recipe.data_workers
        )
        folder = share(prepared, preparation, DATA_FOLDER, situation)
        data, limit = prepared[folder], prepared[folder].index.settings.seq_len
        for report in () if arm.begun else data.reports:
            report.refuse_losing_most(limit)
        idle.append((arm.asked.request, idle_for_data(data, asks_questions)))
        decided = fitted_to(data, arm.recipe, recipe, arm.model)
        saw_held_out = bool(arm.begun and arm.begun.saw_held_out)
        given = frozenset(given_settings(arm.asked))
        trainings.append(TrainingPlan(decided, given, folder, [], arm.match, saw_held_out=saw_held_out))
    refuse_idle(idle, SETTINGS if all(arm.begun for arm in arms) else ())
    return Tuning(trainings, [described(folder, data) for folder, data in prepared.items()], prepared)


def share(prepared: dict[str, Prepared], preparation: Preparation, stem: str, situation: Situation) -> str:
    """The folder of its tokens, which are added to `prepared` unless another arm has the same."""
    for folder, data in prepared.items():
        if preparation.settings(data.index.chars) == data.index.settings:
            return folder
    folder = f"{stem}-{len(prepared) + 1}" if prepared else stem
    places = [situation.output.replacement / folder, situation.output.path / folder]
    is_kept = situation.run is not None
    prepared[folder] = situation.ranks.first(lambda: preparation.prepared(places, situation.scratch, is_kept))
    if prepared[folder].folder in places:
        logger.info("The data is prepared already, in %s.", prepared[folder].folder)
    return folder


def described(folder: str, data: Prepared, **more: Any) -> Data:
    index, fingerprints = data.index, [report.fingerprint for report in data.reports]
    return Data(folder, asdict(index.settings), index.tokenizer, fingerprints, index.weights, **more)


def settings_for_data(recipe: Recipe, **others: Any) -> DataSettings:
    """The seed counts only where it makes examples or places distractors."""
    names = ("seq_len", "pack_len", "pack", "prompt", "distractors", "max_rows", "held_out_examples")
    seed = recipe.seed if recipe.distractors or others.get("generated") else 0
    return DataSettings(**{name: getattr(recipe, name) for name in names}, seed=seed, **others)


def _longest(arms: Sequence[Wanted], recipes: Sequence[Recipe], situation: Situation) -> int | None:
    """The most tokens in an example, for all the arms that leave `seq_len` open."""
    left_open = [pair for pair in zip(arms, recipes, strict=True) if "seq_len" not in pair[0].asked.request.given]
    for arm, _ in left_open:
        if arm.begun:
            return next(data.settings["seq_len"] for data in situation.stored.data if data.folder == arm.begun.data)
    hardware = Hardware.detect()
    return min((longest_that_fits(recipe, arm.model, hardware, arm.match) for arm, recipe in left_open), default=None)


def _data_settings(
    arm: Wanted, recipe: Recipe, recipes: Sequence[Recipe], longest: int | None, sources: Sources, situation: Situation
) -> Callable[[int], DataSettings]:
    if not sources.training:
        generated = max(other.max_steps * other.batch_size for other in recipes)
        return lambda _: settings_for_data(recipe, generated=generated)
    settings = settings_for_data(recipe)
    if longest and "seq_len" not in arm.asked.request.given:
        settings = replace(settings, seq_len=max(longest, recipe.pack_len))
    # Where the data decides neither the steps nor the batch, its start tells the dry run of an experiment enough.
    is_brief = not situation.run and situation.output.command != "finetune" and not arm.begun
    if is_brief and arm.recipe.max_steps and arm.recipe.batch_size:
        settings = replace(settings, tokens=_DRY_RUN_TOKENS)
    # Otherwise `pack_len` follows `seq_len`, or decides how much of a page is shown.
    if arm.recipe.pack_len or arm.recipe.seq_len or sources.options.documents:
        return lambda _: settings
    return lambda chars: replace(settings, pack_len=min(settings.pack_len, pack_len_for(chars)))
