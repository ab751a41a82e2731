"""A fine-tuning run that has been checked and whose data is ready."""

from dataclasses import dataclass
from typing import Any

from diffattn.checkpoint.fingerprints import fingerprint
from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.run_state import as_asked
from diffattn.stages.finetune.hardware import Hardware
from diffattn.stages.finetune.inputs import Inputs
from diffattn.stages.finetune.matching import Match
from diffattn.stages.finetune.recipe import Recipe


@dataclass(frozen=True)
class Job:
    start: Checkpoint
    recipe: Recipe  # with every setting filled in
    hardware: Hardware
    inputs: Inputs
    match: Match | None = None
    asked: dict[str, Any] | None = None  # from `as_asked`; by default all settings count as given
    base_folder: str | None = None  # where `start` will stand in the end, if it is yet to be moved

    @property
    def base_name(self) -> str:
        return self.base_folder or self.start.origin.repo_id or str(self.start.origin.folder.resolve())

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
