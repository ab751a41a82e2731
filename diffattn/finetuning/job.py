"""A fine-tuning run that has been checked and whose data is ready."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from diffattn.data.encoding import Example
from diffattn.devices.hardware import Hardware
from diffattn.finetuning.defaults import quickest
from diffattn.finetuning.inputs import Inputs
from diffattn.finetuning.matching import Match
from diffattn.finetuning.memory import Memory, cures, estimate_memory
from diffattn.finetuning.sizing import disk_needed
from diffattn.runs.fingerprints import tokenizer_digest
from diffattn.runs.store import Run, Step
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe

logger = logging.getLogger(__name__)

Score = Callable[[Checkpoint, Any, list[Example]], float]  # a model's mean loss in a dtype, on this rank's device


@dataclass(frozen=True)
class Job:
    start: Checkpoint
    recipe: Recipe  # with every setting filled in
    hardware: Hardware
    inputs: Inputs
    match: Match | None = None
    free: frozenset[str] = frozenset()  # the settings for speed that the user left open
    base_folder: str | None = None  # where `start` will stand in the end, if it is yet to be moved
    # An experiment keeps the held-out losses for its report, and has more to do afterwards, which is counted in steps.
    score: Score | None = None
    later_steps: float = 0

    @property
    def base_name(self) -> str:
        return self.base_folder or self.start.origin.repo_id or str(self.start.origin.folder.resolve())

    @cached_property
    def memory(self) -> Memory:
        return estimate_memory(self.start, self.recipe, self.hardware, self.match)

    def below(self, too_much: float) -> "Job":
        """The job with settings for speed whose estimate is lower than one that ran out of memory, if there are any."""
        if self.memory.peak < too_much:
            return self
        at_once = self.recipe.micro_batch_size
        recipe = quickest(self.recipe, [self.start], self.hardware, self.free, self.match, at_once, too_much)
        return replace(self, recipe=recipe)

    @property
    def pace(self) -> str:
        checkpointing = "with" if self.recipe.gradient_checkpointing else "without"
        return f"a micro-batch of {self.recipe.micro_batch_size}, {checkpointing} gradient checkpointing"

    def announce(self) -> None:
        recipe, per_pass = self.recipe, self.recipe.micro_batch_size * self.hardware.ranks
        if recipe.seq_len > recipe.pack_len:
            logger.info("So that long rows stay whole, a sequence may have %s tokens.", f"{recipe.seq_len:,}")
        if recipe.batch_size % per_pass:
            logger.warning(
                f"A step has {recipe.batch_size} sequences and the devices take {per_pass} at once, so some of their "
                f"time is idle. To use all of it, give a --batch-size that is a multiple of {per_pass}."
            )
        logger.info("%s That is for %s.", self.memory.describe(self.hardware), self.pace)
        if self.memory.peak > self.hardware.memory:
            harmless, others = cures(self.recipe, self.hardware, self.start)
            logger.warning("This run is unlikely to fit. Try this, in order: %s.", "; ".join(harmless + others))

    def step(self, name: str, run: Run, source: Checkpoint, **settings: Any) -> Step:
        """The model starts as `source`, or as what an earlier step makes of that with `settings`."""
        outcome = self.recipe.outcome_settings()
        inputs: dict[str, Any] = {
            "settings": settings | outcome,
            "model": source.fingerprint,
            "tokenizer": tokenizer_digest(source),
            "data": [report.fingerprint for report in self.inputs.reports],
            "data weights": self.inputs.weights,
            "--match": self.match and self.match.parameters,
        }
        if self.match and self.match.targets:
            inputs["adapter of --match"] = [sorted(self.match.targets), self.match.alpha]
        size = disk_needed(self.start, self.recipe, self.hardware, self.match)
        return Step(name, inputs, chosen_defaults(outcome, run), size=size)


def chosen_defaults(settings: dict[str, Any], run: Run) -> dict[str, Any]:
    """The values of the settings that the call left open. `max_steps` follows the data, and so is found again."""
    left_open = {key for key, value in run.call["settings"].items() if value is None} - {"max_steps"}
    return run.defaults() | {key: value for key, value in settings.items() if key in left_open}
