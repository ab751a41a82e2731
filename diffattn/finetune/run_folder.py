"""A fine-tuning run's log and training checkpoints."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffattn.checkpoint.run_state import RunState


@dataclass(frozen=True)
class RunFolder(RunState):
    command: str = "finetune"

    @property
    def partial(self) -> Path:
        """A checkpoint is written here, and moved up once it is whole."""
        return self.path / ".partial"

    @property
    def log(self) -> Path:
        return self.path / "log.jsonl"

    def resume(self, identity: dict[str, Any]) -> None:
        super().resume(identity)
        shutil.rmtree(self.partial, ignore_errors=True)

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=step_of)

    def publish(self, step: int, keep: int | None) -> None:
        written, final = self.partial / f"checkpoint-{step}", self.path / f"checkpoint-{step}"
        for path in written.rglob("*"):
            if path.is_file():
                with path.open("rb+") as stream:
                    os.fsync(stream.fileno())
        if not final.exists():
            written.rename(final)
        for old in self.checkpoints()[: -keep if keep else 0]:
            old.rename(self.partial / old.name)  # out of sight first, so that no half-deleted one is ever resumed
        shutil.rmtree(self.partial)

    def discard_if_unused(self) -> None:
        """After a failure. A run that saved nothing leaves nothing."""
        shutil.rmtree(self.partial, ignore_errors=True)
        if self.exists() and not self.checkpoints():
            self.remove()
            if not any(self.output.path.iterdir()):
                self.output.path.rmdir()


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
