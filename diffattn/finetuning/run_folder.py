"""A fine-tuning run's log and training checkpoints."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffattn.errors import OutputError
from diffattn.runs.output import sync
from diffattn.runs.ownership import (
    TRAINER_STATE,
    checkpoint_files,
    checkpoint_folders,
    delete,
    holds_result,
    written_files,
)
from diffattn.runs.store import RunState
from diffattn.weights.record import RECORD_FILE, files_under, write_record


@dataclass(frozen=True)
class RunFolder(RunState):
    command: str = "finetune"
    how_to_go_on: str = "rerun with --resume"  # for messages, in the terms of the command that the user gave
    base: dict[str, Any] = field(default_factory=dict)  # where the starting model is

    @property
    def partial(self) -> Path:
        """A checkpoint is written here, and moved up once it is whole."""
        return self.path / ".partial"

    @property
    def log(self) -> Path:
        return self.path / "log.jsonl"

    def checkpoints(self) -> list[Path]:
        """The checkpoints that are complete, oldest first."""
        return [path for path in checkpoint_folders(self.output.path) if path / TRAINER_STATE in checkpoint_files(path)]

    def publish(self, step: int, keep: int | None) -> None:
        written, final = self.partial / f"checkpoint-{step}", self.path / f"checkpoint-{step}"
        if final not in self.checkpoints():
            saved = self.saved()  # with these, the checkpoint can be opened as a model
            start = None if self.is_format_1 else saved["model"]
            write_record(written, self.base | {"start": start, "recipe": saved["settings"]})
            for name in files_under(written):
                sync(written / name)
            self._move(written, final)
        self.prune(keep)

    def prune(self, keep: int | None) -> None:
        """Delete all but the `keep` latest checkpoints, and whatever a kill left of others."""
        kept = self.checkpoints()[-keep if keep else 0 :]
        for old in checkpoint_folders(self.output.path):
            if old not in kept:
                delete(checkpoint_files(old), self.path)
        self.drop_partial()

    def _move(self, written: Path, final: Path) -> None:
        delete(checkpoint_files(final), self.path)  # what a kill left of an earlier one
        if not final.exists():
            written.rename(final)
            return
        # The folder holds files of the user's, so ours move in beside them.
        names = sorted(files_under(written), key=lambda name: (name == TRAINER_STATE, name != RECORD_FILE))
        if taken := next((name for name in names if os.path.lexists(final / name)), None):
            raise OutputError(
                f"diffattn did not write {final / taken}, and it is in the way. Move it away, and {self.how_to_go_on}."
            )
        for name in names:
            (final / name).parent.mkdir(parents=True, exist_ok=True)
            (written / name).rename(final / name)

    def drop_partial(self) -> None:
        shutil.rmtree(self.partial, ignore_errors=True)

    def discard_if_unused(self) -> None:
        """Clean up after a run that failed before it saved anything. Files that the user has added are kept."""
        self.drop_partial()
        folder = self.output.path
        if not self.checkpoints() and not holds_result(folder):
            ours = written_files(folder)
            if all(folder / name in ours for name in files_under(folder)):
                delete(ours, folder)
                with suppress(OSError):
                    folder.rmdir()
