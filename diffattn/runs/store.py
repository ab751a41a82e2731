"""A run is a list of named steps. Each has inputs, and a folder in which its result is whole or absent.

A step whose inputs are those of its result is done, so running a command again goes on where it stopped. A step whose
inputs changed is obsolete. If it is precious, losing it takes `--overwrite`, and then the run is built beside the
earlier one, which stays until the new one is finished.
"""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffattn.devices.ranks import Ranks
from diffattn.errors import OutputError, SettingsError
from diffattn.runs.disk import link, replace_object, require_space
from diffattn.runs.fingerprints import Inputs, changes, digest_of
from diffattn.runs.output import Output
from diffattn.runs.ownership import progress_files, step_files
from diffattn.runs.state import (
    ITSELF,
    PROGRESS_FOLDER,
    RUN_FILE,
    SCORES_FOLDER,
    has_work,
    is_finished,
    precious_work,
    read_state,
    saved_step,
    steps_of,
    write_state,
)
from diffattn.weights.json_files import read_object
from diffattn.weights.model import Checkpoint
from diffattn.weights.record import files_under, write_record

logger = logging.getLogger(__name__)

_KEPT_IN_STATE = ("inputs", "conditions", "notes")  # The first two are those of a step in the run's own folder.


@dataclass(frozen=True)
class Step:
    name: str  # of its folder
    inputs: Inputs = field(default_factory=dict)
    is_precious: bool = True


@dataclass(frozen=True)
class Run:
    """All ranks make the same calls, except where a method says otherwise. The first rank makes the changes."""

    output: Output
    ranks: Ranks
    root: Path  # the output, or its replacement

    @classmethod
    @contextmanager
    def locked(cls, output: Output, ranks: Ranks) -> Iterator["Run"]:
        def check() -> None:
            if not output.overwrite and output.holds != output.command and files_under(output.path):
                raise output.already_exists()

        with ranks.first_enters(output.locked):
            ranks.require_shared(output.scratch)
            ranks.first(check)
            yield cls(output, ranks, output.path)

    @property
    def replacement(self) -> "Run":
        return replace(self, root=self.output.replacement)

    def obsolete(self, steps: Sequence[Step]) -> dict[str, list[str]]:
        """The precious work here that these steps would not keep, with the reasons. Any rank may ask."""
        found = {name: [f"this command would not make {name}"] for name in precious_work(self.root)}
        if is_finished(self.root):
            found[ITSELF] = [f"another command wrote {self.root}"]
        for step in steps:
            found[step.name] = self._objections(step)
        return {name: reasons for name, reasons in found.items() if reasons}

    def _objections(self, step: Step) -> list[str]:
        folder = self.folder(step)
        if not has_work(folder):
            return []
        if "inputs" not in saved_step(folder):
            return [f"another command wrote {folder}"]
        return changes(saved_step(folder)["inputs"], step.inputs) if step.is_precious else []

    def require_overwrite(self, obsolete: Mapping[str, list[str]]) -> None:
        if obsolete and not self.output.overwrite:
            name, reasons = next(iter(obsolete.items()))
            raise SettingsError(
                f"Cannot go on with the run in {self.root / name}: {'; '.join(reasons)}. "
                "Restore that, or add --overwrite to lose what it makes obsolete."
            )

    def without(self, obsolete: Collection[str], steps: Sequence[Step]) -> "Run":
        """The run in which to do the steps. A finished result stays where it is until its replacement is whole."""
        if not any(is_finished(self.root / name) for name in obsolete):
            return self
        for name in {*steps_of(self.root), *(step.name for step in steps), PROGRESS_FOLDER}:
            if (folder := self.root / name).is_symlink():
                raise OutputError(f"{folder} is a link, so it cannot be replaced in one step. Choose another output.")
        self.output.announce_discard()
        return self.replacement

    @contextmanager
    def doing(self, steps: Sequence[Step], plan: dict[str, Any], sizes: Mapping[str, int]) -> Iterator[None]:
        """Drop what is obsolete, and store the plan. `sizes` are the bytes that some of the steps need."""
        self.ranks.first(lambda: self._begin(steps, plan, sizes))
        yield
        if self.root != self.output.path:
            self.ranks.each(lambda: None)  # no rank may still be reading the replacement
            self.ranks.first(self.output.adopt_replacement)

    def _begin(self, steps: Sequence[Step], plan: dict[str, Any], sizes: Mapping[str, int]) -> None:
        obsolete = self.obsolete(steps)
        self.require_overwrite(obsolete)
        missing = [step for step in steps if step.name in obsolete or not _has_work_for(self.folder(step), step)]
        taken_over = [step for step in missing if _has_work_for(self.final_folder(step), step) and step.inputs]
        require_space(self.root, sum(sizes.get(step.name, 0) for step in missing if step not in taken_over))

        self._discard(obsolete, steps)
        if precious_work(self.root):
            logger.info("Going on with the run in %s.", self.root)
        state = {key: value for key, value in read_state(self.root).items() if key in _KEPT_IN_STATE}
        listed = {step.name: step.is_precious for step in steps}
        write_state(self.root, state | {"command": self.output.command, "steps": listed, "plan": plan}, self.scratch)
        for step in taken_over:
            earlier, folder = self.final_folder(step), self.folder(step)
            with self.output.staging(folder, step_files(folder)) as staged:
                for path in step_files(earlier):
                    link(path, staged / path.relative_to(earlier))

    def _discard(self, obsolete: Collection[str], steps: Sequence[Step]) -> None:
        is_other_command = read_state(self.root).get("command") != self.output.command
        if obsolete or (is_other_command and has_work(self.root)):
            logger.warning("The unfinished run in %s is discarded, as far as it is obsolete.", self.root)
        dropped = steps_of(self.root).keys() - {step.name for step in steps}
        for name in {*obsolete, *dropped}:
            self.remove(Step(name))
        if is_other_command:
            self.output.remove(self.root, progress_files(self.root))

    # Within `doing`

    @property
    def scratch(self) -> Path:
        return self.output.scratch

    def folder(self, step: Step) -> Path:
        return self.root / step.name

    def final_folder(self, step: Step) -> Path:
        """Where the step will be when the command has ended."""
        return self.output.path / step.name

    def final_place(self, model: Checkpoint) -> str | None:
        """The same for a model, if it is the result of a step."""
        folder = model.origin.folder
        return str(self.output.path / folder.name) if folder.parent == self.root else None

    def is_done(self, step: Step) -> bool:
        folder = self.folder(step)
        return self.ranks.first(lambda: is_finished(folder) and _has_work_for(folder, step))

    def keep_progress(self, step: Step, conditions: Inputs | None = None) -> Path:
        """Give the folder for a step's progress. That depends on `conditions`, though the step's result does not."""

        def begin() -> None:
            folder = self.folder(step)
            reasons = changes(read_state(folder).get("conditions", {}), conditions or {})
            if reasons and has_work(folder):
                self.require_overwrite({step.name: reasons})
                logger.warning("The work in %s is discarded: %s.", folder, "; ".join(reasons))
                self.remove(step)
            own = {"inputs": step.inputs, "conditions": conditions or {}}
            write_state(folder, read_state(folder) | own, self.scratch)

        self.ranks.first(begin)
        return self.folder(step) / PROGRESS_FOLDER

    def noted(self, key: str) -> Any:
        """What an earlier start of this run has found out, or `None`."""
        return self.ranks.first(lambda: read_state(self.root).get("notes", {}).get(key))

    def note(self, key: str, value: Any) -> None:
        """Any rank may call this by itself."""
        state = read_state(self.root)
        with suppress(FileNotFoundError):  # the first rank has noted it too, and left
            write_state(self.root, state | {"notes": state.get("notes", {}) | {key: value}}, self.scratch)

    def kept(
        self, step: Step, inputs: Inputs, compute: Callable[[Path], dict[str, Any]], ranks: Ranks
    ) -> dict[str, Any]:
        """A small part of a step, which is found again by its own inputs. All the `ranks` that compute it call this.

        `compute` may keep its progress in a folder, which it is given, and which is removed afterwards.
        """
        name = f"{SCORES_FOLDER}/{digest_of(inputs)}.json"
        path, earlier = self.folder(step) / name, self.final_folder(step) / name
        progress = path.with_suffix("")

        def stored(new: dict[str, Any] | None = None) -> dict[str, Any] | None:
            if new is not None or (earlier.exists() and not path.exists()):
                replace_object(path, read_object(earlier) if new is None else new, self.scratch)
            if not path.exists():
                return None
            shutil.rmtree(progress, ignore_errors=True)
            return read_object(path)

        if (found := ranks.first(stored)) is None:
            new = compute(progress)
            found = ranks.first(lambda: stored(new))
        return found or {}

    @contextmanager
    def writing(self, step: Step, record: dict[str, Any]) -> Iterator[Path]:
        """Stage the step's result. The block may add to `record`. Only one rank calls this."""
        folder = self.folder(step)
        with self.output.staging(folder, step_files(folder) - progress_files(folder)) as staged:
            yield staged
            write_record(staged, record | {"inputs": step.inputs})

    def remove(self, step: Step, only_progress: bool = False) -> None:
        """Only one rank calls this."""
        folder = self.folder(step)
        files = progress_files(folder) if only_progress else step_files(folder)
        self.output.remove(folder, files - {self.root / RUN_FILE})


def _has_work_for(folder: Path, step: Step) -> bool:
    saved = saved_step(folder) if has_work(folder) else {}
    return "inputs" in saved and not changes(saved["inputs"], step.inputs)
