"""The scores that an evaluation keeps in `checkpoints/`, so that a rerun measures only what is missing."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffattn.data.templates import ChatTemplate
from diffattn.evaluation.planning import EvaluationPlan
from diffattn.evaluation.results import COLLAPSED, OFF
from diffattn.runs.fingerprints import fingerprint, last_modified
from diffattn.runs.output import sync
from diffattn.runs.ownership import RUN_FILE
from diffattn.runs.store import RunState
from diffattn.weights.inference import needs_rounding
from diffattn.weights.json_files import read_object, write_object
from diffattn.weights.model import Checkpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores(RunState):
    command: str = "evaluate"

    def _file(self, model: int, part: str, form: str) -> Path:
        return self.path / f"{model}-{part}{form and '-'}{form}.json"

    def kept(self, model: int, part: str, form: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        path = self._file(model, part, form)
        if not path.exists():
            write_object(path.with_suffix(".partial"), compute())
            sync(path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
        return read_object(path)

    def upgrade(self, plan: EvaluationPlan, models: dict[str, Checkpoint], identity: dict[str, Any]) -> None:
        """Bring a run of an earlier format up to date, if it is of these settings and models.

        Scores that today's rules would change are dropped. The fingerprints of format 1 do not show that a model is
        unchanged, so there the files' times have to.
        """
        saved, format_1 = self.saved(), self.is_format_1
        as_it_knew_them = [[name, fingerprint(model, format_1, tokenizer=True)] for name, model in models.items()]
        if self.changed_settings(identity["settings"]) or saved["models"] != as_it_knew_them:
            return
        began = (self.output.path / RUN_FILE).stat().st_mtime
        everything = {"costs", *(task.name for task in plan.tasks)}
        outdated = {
            task.name for task in plan.tasks if saved["examples"].get(task.name) != identity["examples"][task.name]
        }
        for index, (name, model) in enumerate(models.items()):
            parts = set(outdated)
            if ChatTemplate(model.tokenizer).may_think:  # it was scored from a prompt that its users do not get
                parts |= {"needles", "qa", "attention"}
            if format_1 and (last_modified(model) > began or needs_rounding(model, plan.dtype)):  # it did not round
                parts = everything
            files = [self._file(index, part, form) for part in parts for form in ("", OFF)]
            files += [self._file(index, part, COLLAPSED) for part in everything]  # no command could repeat that fit
            if dropped := [path for path in files if path.exists()]:
                logger.warning("%s: %d stored results may be outdated, and are measured again.", name, len(dropped))
            for path in dropped:
                path.unlink()
        kept = [name for index, name in enumerate(models) if any(self.path.glob(f"{index}-*.json"))]
        self.save(identity | {"unverified": kept if format_1 else saved.get("unverified", [])})

    def doubts(self) -> list[str]:
        """Notes for the report on scores that were kept on the evidence of file times, which a copy resets."""
        if not (names := self.saved().get("unverified")):
            return []
        return [
            f"Scores of {', '.join(names)} were stored by an earlier release, and only file times show that the models "
            "have not changed since. Delete the report's folder to measure them again."
        ]
