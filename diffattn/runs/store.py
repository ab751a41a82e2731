"""`OUTPUT/checkpoints`: where a long command keeps its progress, with a record of what it was started on."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from diffattn.errors import OutputError, SettingsError
from diffattn.runs.output import Output, sync
from diffattn.runs.ownership import (
    CHECKPOINTS_FOLDER,
    REPLACEMENT_FOLDER,
    RUN_FILE,
    delete,
    holds_result,
    is_unfinished,
    run_command,
    with_stages,
    written_files,
)
from diffattn.weights.json_files import read_object, write_object

logger = logging.getLogger(__name__)

# In format 1, a model's fingerprint covers only the first row of each tensor, a data folder is read whatever its
# splits, and a training checkpoint has no list of its files. Up to format 2, some rows gave other tokens.
RUN_FORMAT = 3
_EARLIER_DATA = "data as first read"
_DESCRIBING = ("format", "command", "settings", "asked", "unverified", _EARLIER_DATA)


def as_asked(settings: dict[str, Any], *inputs: Any) -> dict[str, Any]:
    """A call as the user made it, with `None` for a default. `inputs` are hashed, so that no path is stored."""
    return {"settings": settings, "inputs": hashlib.sha256(json.dumps(inputs).encode()).hexdigest()}


def _is_same_call(saved: dict[str, Any] | None, asked: dict[str, Any]) -> bool:
    """A setting that a later version adds does not count."""
    now = json.loads(json.dumps(asked))
    return (
        saved is not None and saved["inputs"] == now["inputs"] and saved["settings"].items() <= now["settings"].items()
    )


@dataclass(frozen=True)
class RunState:
    """A run of `command` in `output`. Change it only under the lock.

    A run's identity is all that decides its result: `settings`, whose changes are named one by one, and other entries.
    Those in `_DESCRIBING` are not compared.
    """

    output: Output
    command: str

    # Format 1 stored this too, although every backend computes the same thing.
    _NOT_COMPARED: ClassVar = ("attn_implementation",)

    @property
    def path(self) -> Path:
        return self.output.path / CHECKPOINTS_FOLDER

    @property
    def replacement(self) -> Self:
        return replace(self, output=Output(self.output.path / REPLACEMENT_FOLDER))

    def exists(self) -> bool:
        return (self.output.path / RUN_FILE).is_file()

    def any_exists(self) -> bool:
        return self.exists() or self.replacement.exists()

    def own_runs(self) -> list[Self]:
        """The runs of this command that are here, the newer first."""
        return [run for run in (self.replacement, self) if run_command(run.output.path) == self.command]

    def begun(self, asked: dict[str, Any]) -> Self | None:
        """The run that a call goes on with. `asked` comes from `as_asked`.

        Finishing a replacement deletes the earlier result, so in doubt the call belongs to the earlier run.
        """
        runs = self.own_runs()
        if not runs and self.any_exists():
            other = (self if self.exists() else self.replacement).saved()["command"]
            raise OutputError(f"{self.output.path} holds a run of `{other}`. Choose another folder.")
        if len(runs) == 2 and not _is_same_call(self.replacement.saved().get("asked"), asked):
            given = {key: value for key, value in asked["settings"].items() if value is not None}
            if not self.changed_settings(self.saved()["settings"] | given):
                logger.warning("%s holds another, unfinished run, which stays as it is.", self.replacement.output.path)
                return self
        return runs[0] if runs else None

    def defaults(self) -> dict[str, Any]:
        """The values of the settings that were not given when the run began, and the learning rate in any case.

        Format 1 does not say which those were.
        """
        saved = self.saved()
        asked = saved.get("asked", {"settings": {"lambda_lr": None}})["settings"] | {"lr": None}
        return {key: saved["settings"].get(key) for key, value in asked.items() if value is None}

    def interrupted(self, identity: dict[str, Any]) -> Self | None:
        """Find an unfinished run with exactly this identity. Starting it again would only lose its work."""
        unfinished = (run for run in self.own_runs() if is_unfinished(run.output.path))
        return next((run for run in unfinished if not run.changes(identity)), None)

    def saved(self) -> dict[str, Any]:
        match saved := read_object(self.output.path / RUN_FILE):
            case {"format": 1 | 2 | 3, "command": str(), "settings": dict()}:
                return saved
        raise OutputError(f"{self.output.path / RUN_FILE} is damaged, or its `format` needs a later diffattn.")

    @property
    def is_format_1(self) -> bool:
        return self.saved()["format"] == 1

    @property
    def is_of_earlier_format(self) -> bool:
        return self.saved()["format"] < RUN_FORMAT

    @property
    def earlier_data(self) -> Any:
        """The fingerprints that an earlier release took of this run's data, if they are not today's."""
        saved = self.saved() if self.exists() else {}
        return saved.get(_EARLIER_DATA) if saved.get(_EARLIER_DATA) != saved.get("data") else None

    def _take_todays_reading(self, identity: dict[str, Any]) -> None:
        """A run of an earlier format goes on with its files as they are read now. From then on they must not change."""
        saved = self.saved()
        if not self.is_of_earlier_format or "data" not in saved or _EARLIER_DATA in saved:
            return
        names_same_inputs = "asked" not in saved or saved["asked"]["inputs"] == identity["asked"]["inputs"]
        if not names_same_inputs or self.changes(identity | {"data": saved["data"]}):
            return
        self._write(saved | {"data": identity["data"], _EARLIER_DATA: saved["data"]})
        if self.earlier_data:
            logger.warning(
                "The data of %s gives other tokens than when the run began, because an earlier release misread it or "
                "because it was edited. The run keeps its training so far, and no longer scores a part of that data. "
                "To start again, pass --overwrite.",
                self.output.path,
            )

    def changed_settings(self, settings: dict[str, Any]) -> list[str]:
        now = json.loads(json.dumps(settings))
        # Only what was saved is compared, so a setting that a later version adds does not block an older run.
        return [
            f"`{key}` was {value!r:.60} and is now {now.get(key)!r:.60}"
            for key, value in self.saved()["settings"].items()
            if now.get(key) != value and key not in self._NOT_COMPARED
        ]

    def changes(self, identity: dict[str, Any]) -> str:
        """How `identity` differs from the saved run's, in words. Empty if it does not."""
        saved, now = self.saved(), json.loads(json.dumps(identity))
        others = [f"the {key} changed" for key in saved if key not in _DESCRIBING and saved[key] != now.get(key)]
        return "; ".join(self.changed_settings(identity["settings"]) or others)

    def require_same(self, identity: dict[str, Any]) -> None:
        self._take_todays_reading(identity)
        if changes := self.changes(identity):
            raise SettingsError(
                f"Cannot go on with the run in {self.output.path}: {changes}. "
                "Restore that, or start again with --overwrite."
            )

    @contextmanager
    def running(self, identity: dict[str, Any], begun: Self | None) -> Iterator[Self]:
        """Go on with `begun`, or start a run. The block writes its result to the output of the run that it is given.

        If OUTPUT holds a result already, that is the replacement's folder, which takes OUTPUT's place when the block
        ends well. Until then the earlier result stays as it is.
        """
        if begun is None and self.replacement.exists() and not is_unfinished(self.replacement.output.path):
            if self.replacement in self.own_runs() and not self.replacement.changes(identity):
                begun = self.replacement  # it is whole, and only the swap is left
            else:
                self.output.adopt_replacement()
        run = begun or (self.replacement if holds_result(self.output.path) else self)
        if run != self:
            self._refuse_links()
        try:
            with ExitStack() as lock:
                if run != self:
                    lock.enter_context(run.output.locked())
                if begun is None:
                    self.output.announce_discard()
                    run._start(identity)
                yield run
        finally:
            with suppress(OSError):
                self.path.rmdir()  # if it was made only for a replacement that came to nothing
        if run != self:
            self.output.adopt_replacement()

    def _refuse_links(self) -> None:
        for folder in (*with_stages(self.output.path), self.path):
            if folder.is_symlink():
                raise OutputError(f"{folder} is a link, so it cannot be replaced in one step. Choose another output.")

    def _start(self, identity: dict[str, Any]) -> None:
        folder = self.output.path
        if self.exists():
            delete(written_files(folder) - {folder / RUN_FILE}, folder)
        self.save(identity)

    def save(self, identity: dict[str, Any]) -> None:
        self._write({**identity, "format": RUN_FORMAT, "command": self.command})

    def _write(self, content: dict[str, Any]) -> None:
        # Written beside OUTPUT and moved in, so that a kill never leaves a folder that looks like someone else's.
        fresh = self.output.scratch() / Path(RUN_FILE).name
        write_object(fresh, content)
        sync(fresh)
        self.path.mkdir(parents=True, exist_ok=True)
        fresh.replace(self.output.path / RUN_FILE)
