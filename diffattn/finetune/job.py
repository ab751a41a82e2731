"""A fine-tuning run that has been checked and whose data is ready."""

import math
from dataclasses import dataclass, replace
from typing import Any

from diffattn.checkpoint.fingerprints import fingerprint
from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.run_state import as_asked
from diffattn.finetune.hardware import Hardware, check_length
from diffattn.finetune.inputs import Inputs
from diffattn.finetune.matching import Match


@dataclass(frozen=True)
class Job:
    start: Checkpoint
    recipe: Any  # with every setting filled in
    hardware: Hardware
    inputs: Inputs
    match: Match | None = None
    asked: dict[str, Any] | None = None  # from `as_asked`; by default all settings count as given
    base_folder: str | None = None  # where `start` will stand in the end, if it is yet to be moved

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


def with_steps(recipe: Any, inputs: Inputs) -> Any:
    steps = recipe.max_steps or recipe.epochs * sum(map(len, inputs.train)) / recipe.batch_size
    check_length(steps, recipe.batch_size)
    return replace(recipe, max_steps=math.ceil(steps))
