"""A training's log and checkpoints. A checkpoint is written aside, and moved into place once it is whole."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffattn.errors import OutputError
from diffattn.runs.disk import sync
from diffattn.runs.ownership import delete, recorded_files
from diffattn.runs.state import checkpoint_folders
from diffattn.weights.location import TRAINER_STATE
from diffattn.weights.record import RECORD_FILE, files_under, write_record


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    record: dict[str, Any]  # with this, a checkpoint can be opened as a model

    @property
    def partial(self) -> Path:
        return self.folder / ".partial"

    @property
    def log(self) -> Path:
        return self.folder / "log.jsonl"

    def whole(self) -> list[Path]:
        """Oldest first."""
        return [path for path in checkpoint_folders(self.folder.parent) if path / TRAINER_STATE in recorded_files(path)]

    def publish(self, step: int, keep: int | None) -> None:
        written = self.partial / f"checkpoint-{step}"
        final = self.folder / written.name
        if final not in self.whole():
            write_record(written, self.record)
            for name in files_under(written):
                sync(written / name)
            self._move(written, final)
        self.prune(keep)

    def prune(self, keep: int | None) -> None:
        """Delete all but the `keep` latest checkpoints, and whatever a kill left of others."""
        kept = self.whole()[-keep:] if keep else self.whole()
        for old in checkpoint_folders(self.folder.parent):
            if old not in kept:
                delete(recorded_files(old), self.folder)
        shutil.rmtree(self.partial, ignore_errors=True)

    def _move(self, written: Path, final: Path) -> None:
        delete(recorded_files(final), self.folder)  # what a kill left of an earlier one
        if not final.exists():
            written.rename(final)
            return
        # The folder holds files of the user's, so ours move in beside them.
        names = sorted(files_under(written), key=lambda name: (name == TRAINER_STATE, name != RECORD_FILE))
        for name in names:
            if os.path.lexists(final / name):
                raise OutputError(f"diffattn did not write {final / name}, and it is in the way. Move it away.")
        for name in names:
            (final / name).parent.mkdir(parents=True, exist_ok=True)
            (written / name).rename(final / name)
