"""A fine-tuning run that has been checked and whose data is ready."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from diffattn.devices.hardware import Hardware
from diffattn.finetuning.inputs import Inputs
from diffattn.finetuning.matching import Match
from diffattn.finetuning.memory import Memory, cures, estimate_memory
from diffattn.finetuning.recipe import Recipe
from diffattn.runs.fingerprints import fingerprint
from diffattn.runs.store import as_asked
from diffattn.weights.model import Checkpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    start: Checkpoint
    recipe: Recipe  # with every setting filled in
    hardware: Hardware
    inputs: Inputs
    match: Match | None = None
    asked: dict[str, Any] | None = None  # from `as_asked`; by default all settings count as given
    base_folder: str | None = None  # where `start` will stand in the end, if it is yet to be moved
    follows_training: bool = False  # it is a control, whose settings must stay those of a model that is trained

    @property
    def base_name(self) -> str:
        return self.base_folder or self.start.origin.repo_id or str(self.start.origin.folder.resolve())

    @cached_property
    def memory(self) -> Memory:
        return estimate_memory(self.start, self.recipe, self.hardware, self.match)

    def announce_memory(self) -> None:
        logger.info("%s", self.memory.describe(self.hardware))
        if self.memory.peak > self.hardware.memory:
            harmless, others = cures(self.recipe, self.hardware, self.start)
            logger.warning("This run is unlikely to fit. Try this, in order: %s.", "; ".join(harmless + others))

    def call(self) -> dict[str, Any]:
        return self.asked or as_asked(self.recipe.outcome_settings())

    def identity(self, format_1: bool) -> dict[str, Any]:
        return {
            "settings": self.recipe.outcome_settings(),
            "asked": self.call(),
            "model": fingerprint(self.start, format_1),
            "data": [report.fingerprint for report in self.inputs.reports],
            "data weights": self.inputs.weights,
            "--match": self.match and self.match.parameters,
            # Sharded optimizer state loads only as it was saved.
            "sharding": self.hardware.sharding and [self.hardware.sharding, self.hardware.ranks],
        }
