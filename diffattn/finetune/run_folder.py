"""`OUTPUT/checkpoints`: what a run was started with, its log, and its training checkpoints."""

import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffattn.checkpoint.json_files import read_object, write_object
from diffattn.checkpoint.output import CHECKPOINTS_FOLDER, RUN_FILE, Output
from diffattn.errors import OutputError, SettingsError

RUN_FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    output: Output

    @property
    def path(self) -> Path:
        return self.output.path / CHECKPOINTS_FOLDER

    @property
    def partial(self) -> Path:
        """A checkpoint is written here, and moved up once it is whole."""
        return self.path / ".partial"

    @property
    def log(self) -> Path:
        return self.path / "log.jsonl"

    def exists(self) -> bool:
        return (self.output.path / RUN_FILE).is_file()

    def start(self, identity: dict[str, Any]) -> None:
        if self.path.exists() and not self.exists():
            raise OutputError(f"diffattn did not write {self.path}. Move it away.")
        self._remove_run()
        # Built beside OUTPUT and moved in, so that a kill never leaves a folder that looks like someone else's.
        fresh = self.output.scratch() / CHECKPOINTS_FOLDER
        fresh.mkdir()
        write_object(fresh / Path(RUN_FILE).name, {"format": RUN_FORMAT, **identity})
        self.output.path.mkdir(exist_ok=True)
        fresh.rename(self.path)

    def resume(self, identity: dict[str, Any]) -> None:
        saved = read_object(self.output.path / RUN_FILE)
        if saved.pop("format", None) != RUN_FORMAT:
            raise OutputError(f"The `format` of {self.output.path / RUN_FILE} needs a later diffattn.")
        now = json.loads(json.dumps(identity))
        changes = [
            f"`{k}` was {v!r:.60} and is now {now['recipe'].get(k)!r:.60}"
            for k, v in saved["recipe"].items()
            if now["recipe"].get(k) != v
        ]
        changes = changes or [f"the {key} changed" for key in saved if saved[key] != now.get(key)]
        if changes:
            raise SettingsError(
                f"Cannot resume the run in {self.output.path}: {'; '.join(changes)}. "
                "Restore that, or start again with --overwrite."
            )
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
            self._remove_run()
            if not any(self.output.path.iterdir()):
                self.output.path.rmdir()

    def _remove_run(self) -> None:
        if self.path.exists():
            shutil.rmtree(self.path.rename(self.output.scratch() / "discarded"))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
