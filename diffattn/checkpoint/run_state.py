"""`OUTPUT/checkpoints`: where a long command keeps its progress, with a record of what it was started on."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffattn.checkpoint.json_files import read_object, write_object
from diffattn.checkpoint.output import CHECKPOINTS_FOLDER, RUN_FILE, Output
from diffattn.errors import OutputError, SettingsError

RUN_FORMAT = 1


@dataclass(frozen=True)
class RunState:
    """An identity has `settings`, whose changes are named one by one, and any other entries.

    Change it under the lock.
    """

    output: Output
    command: str

    @property
    def path(self) -> Path:
        return self.output.path / CHECKPOINTS_FOLDER

    def exists(self) -> bool:
        return (self.output.path / RUN_FILE).is_file()

    def start(self, identity: dict[str, Any]) -> None:
        if self.path.exists() and not self.exists():
            raise OutputError(f"diffattn did not write {self.path}. Move it away.")
        self.remove()
        # Built beside OUTPUT and moved in, so that a kill never leaves a folder that looks like someone else's.
        fresh = self.output.scratch() / CHECKPOINTS_FOLDER
        fresh.mkdir()
        write_object(fresh / Path(RUN_FILE).name, {"format": RUN_FORMAT, "command": self.command, **identity})
        self.output.path.mkdir(exist_ok=True)
        fresh.rename(self.path)

    def _saved(self) -> dict[str, Any]:
        saved = read_object(self.output.path / RUN_FILE)
        if saved.pop("format", None) != RUN_FORMAT:
            raise OutputError(f"The `format` of {self.output.path / RUN_FILE} needs a later diffattn.")
        if (command := saved.pop("command", None)) != self.command:
            raise OutputError(f"{self.output.path} holds a run of `{command}`. Choose another folder.")
        return saved

    def saved_settings(self) -> dict[str, Any]:
        return self._saved()["settings"]

    def changes(self, identity: dict[str, Any]) -> str:
        """How `identity` differs from the saved run's, in words. Empty if it does not."""
        saved, now = self._saved(), json.loads(json.dumps(identity))
        # Only what was saved is compared, so a setting that a later version adds does not block an older run.
        changes = [
            f"`{key}` was {value!r:.60} and is now {now['settings'].get(key)!r:.60}"
            for key, value in saved["settings"].items()
            if now["settings"].get(key) != value
        ]
        others = [f"the {key} changed" for key in saved if key != "settings" and saved[key] != now.get(key)]
        return "; ".join(changes or others)

    def resume(self, identity: dict[str, Any]) -> None:
        if changes := self.changes(identity):
            raise SettingsError(
                f"Cannot go on with the run in {self.output.path}: {changes}. "
                "Restore that, or start again with --overwrite."
            )

    def remove(self) -> None:
        if self.path.exists():
            shutil.rmtree(self.path.rename(self.output.scratch() / "discarded"))
