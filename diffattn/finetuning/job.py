"""One training of a plan, as this machine will run it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from diffattn.data.held_out import HeldOutData
from diffattn.data.prepared import Prepared
from diffattn.data.report import DataReport
from diffattn.devices.hardware import Hardware
from diffattn.finetuning.memory import Memory, cures, estimate_memory
from diffattn.finetuning.pace import leanest, left_open, quickest
from diffattn.finetuning.trackers import TrackedRun
from diffattn.runs.plan import Arm, Match, Trial
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe

logger = logging.getLogger(__name__)

Score = Callable[..., float]  # the mean loss of a model, in a dtype, on some `examples`. All ranks call it.


def paced(arm: Arm, trial: Trial, start: Checkpoint, hardware: Hardware) -> tuple[Recipe, frozenset[str]]:
    """The trial's whole recipe on this machine, and the settings for speed that were chosen for it."""
    recipe = arm.trained.recipe_of(trial)
    free = left_open(recipe, hardware, is_small=arm.size is not None)
    return quickest(leanest(recipe, start, hardware), start, hardware, free, arm.trained.match), free


@dataclass(frozen=True)
class Job:
    start: Checkpoint
    recipe: Recipe  # with every setting filled in
    hardware: Hardware
    data: Prepared
    held_out: HeldOutData
    match: Match | None = None
    free: frozenset[str] = frozenset()  # the settings for speed that the user left open
    base_folder: str | None = None  # where `start` will stand in the end, if it is yet to be moved
    # An experiment keeps the held-out losses for its report, and has more work afterwards, counted in updates.
    score: Score | None = None
    scores_in_4_bits: bool = False
    later_updates: float = 0
    tracked: TrackedRun = field(default_factory=TrackedRun)
    callbacks: Sequence[Any] = ()  # the user's

    @classmethod
    def of(cls, arm: Arm, trial: Trial, start: Checkpoint, data: Prepared, held_out: HeldOutData) -> "Job":
        hardware = Hardware.detect()
        recipe, free = paced(arm, trial, start, hardware)
        return cls(start, recipe, hardware, data, held_out, arm.trained.match, free)

    @property
    def reports(self) -> list[DataReport]:
        overlaps = dict(enumerate(self.held_out.overlaps))
        return [replace(report, overlap=overlaps.get(n, 0)) for n, report in enumerate(self.data.reports)]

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
        recipe = quickest(self.recipe, self.start, self.hardware, self.free, self.match, at_once, too_much)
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
