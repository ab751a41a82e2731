"""Checks a fine-tuning run and prepares its data, before any weight is loaded."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diffattn.data.drafts import PAGE_DISTRACTORS
from diffattn.data.forms import Reading
from diffattn.data.readers import as_source
from diffattn.devices.hardware import Hardware
from diffattn.errors import CheckpointError
from diffattn.finetuning.batching import batch_size_for
from diffattn.finetuning.defaults import FOR_SPEED, complete, longest_that_fits, quickest
from diffattn.finetuning.effects import Effects
from diffattn.finetuning.inputs import Inputs, Source, prepare_inputs
from diffattn.finetuning.job import Job
from diffattn.finetuning.matching import Match
from diffattn.finetuning.recipe import Request
from diffattn.finetuning.refusals import check_can_run, check_length, check_recipe_fits
from diffattn.finetuning.turn_end import with_token_rows
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe
from diffattn_settings.commands import Training

_FITTED = ("seq_len", "pack_len", "batch_size", *FOR_SPEED)


@dataclass(frozen=True)
class TrainingPlan:
    """A run whose settings have been checked. Reading its data can take long, so that is a step of its own."""

    start: Checkpoint
    recipe: Recipe  # with every default filled in, except a `max_steps` that depends on the data
    hardware: Hardware
    match: Match | None
    options: Training
    effects: Effects
    fitted: frozenset[str]  # settings that the job fits to the data; the recipe has the most that they can be

    def read_data(self, scratch: Path, prompt_is_used_later: bool = False, most_tokens: float = math.inf) -> Inputs:
        reading = Reading.of(self.options)
        fits = "pack_len" in self.fitted
        keeps = not getattr(self.options, "dry_run", False)
        inputs = prepare_inputs(
            *data_of(self.options), self.start, self.recipe, scratch, reading, most_tokens, fits, keeps
        )
        if not self.effects.resumed:
            inputs.refuse_losing_most(self.recipe.seq_len)
        if not getattr(self.options, "qa", None):  # else they may be meant for that file
            reading.check_all_was_used()
        self.effects.check_data(inputs, prompt_is_used_later=prompt_is_used_later)
        return inputs

    def job(self, inputs: Inputs) -> Job:
        recipe = with_token_rows(self.recipe, self.start, inputs.end_token)
        recipe = replace(recipe, pack_len=inputs.pack_len or recipe.pack_len)
        sequences = sum(map(len, inputs.train))
        if "batch_size" in self.fitted:
            recipe = replace(recipe, batch_size=batch_size_for(sequences))
        steps = recipe.max_steps or recipe.epochs * sequences / recipe.batch_size
        check_length(steps, recipe.batch_size)
        if "seq_len" in self.fitted:
            recipe = replace(recipe, seq_len=max(recipe.pack_len, *(report.needed_len for report in inputs.reports)))
        free = self.fitted & FOR_SPEED
        recipe = quickest(replace(recipe, max_steps=math.ceil(steps)), [self.start], self.hardware, free, self.match)
        return Job(self.start, recipe, self.hardware, inputs, self.match, free)


def data_of(options: Training) -> tuple[list[Source], Source | None]:
    """The sources of the training data, and that of the held-out data. A list of dicts is one source."""
    data = [] if options.data is None else options.data
    if isinstance(data, list | tuple | set) and not any(map(_is_row, data)):
        sources = [as_source(given, f"data[{index}]") for index, given in enumerate(data)]
    else:
        sources = [as_source(data, "data")]
    return sources, None if options.eval_data is None else as_source(options.eval_data, "eval_data")


def _is_row(item: Any) -> bool:
    return isinstance(item, Mapping) and not hasattr(item, "with_format")  # a `DatasetDict` has that


def data_names(options: Training) -> tuple[list[str], str | None]:
    sources, held_out = data_of(options)
    return [str(source) for source in sources], None if held_out is None else str(held_out)


def plan_training(
    start: Checkpoint, options: Training, request: Request, saved: dict[str, Any], match: Match | None = None
) -> TrainingPlan:
    """Check the settings and fill in their defaults. `saved` has those of the run to go on with, if any."""
    check_recipe_fits(request.recipe, start, match)
    if start.tokenizer is None:
        raise CheckpointError(f"{start.name} has no tokenizer files, and fine-tuning needs them. Copy them there.")
    _ = start.record  # a damaged one is refused now, and not after the training
    sources, held_out = data_of(options)
    hardware = Hardware.detect()
    effects = Effects(request, resumed=bool(saved))
    effects.check_model(start, matched=bool(match), has_data=bool(sources), has_eval_data=bool(held_out))
    recipe = request.recipe.or_saved(saved)
    fitted = {name for name in _FITTED if getattr(recipe, name) is None}
    if not sources:  # generated data is made to measure
        fitted &= FOR_SPEED
    if hardware.on_cpu:  # which gains nothing from more than one sequence
        fitted.discard("micro_batch_size")
    if recipe.seq_len or options.documents:  # then it follows `seq_len`, or decides how much of a page is shown
        fitted.discard("pack_len")
    recipe = complete(recipe, start, hardware, generated=not sources)
    if options.documents and "distractors" not in request.given:
        recipe = replace(recipe, distractors=PAGE_DISTRACTORS)
    check_can_run(recipe, start, hardware)
    if "seq_len" in fitted:
        recipe = replace(recipe, seq_len=longest_that_fits(recipe, start, hardware, match))
    return TrainingPlan(start, recipe, hardware, match, options, effects, frozenset(fitted))
