"""A run is a list of named steps. Each has inputs, and a folder in which its result is whole or absent.

A step whose inputs are those of its result is done, so running a command again goes on where it stopped. A step whose
inputs changed is done again. If that would lose something precious, it takes `--overwrite`, and then the whole run is
built beside the earlier one, which stays until the new one is finished.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from diffattn.devices.ranks import Ranks
from diffattn.errors import DataError, OutputError, SettingsError
from diffattn.runs.disk import link, replace_object, require_space
from diffattn.runs.fingerprints import Inputs, changes, digest_of
from diffattn.runs.migration import Inherited
from diffattn.runs.output import Output
from diffattn.runs.ownership import delete, progress_files, step_files, written_files
from diffattn.runs.state import (
    PROGRESS_FOLDER,
    RUN_FILE,
    SCORES_FOLDER,
    has_work,
    is_finished,
    is_unfinished,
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

T = TypeVar("T")
_TOO_MUCH = "too much memory"


@dataclass(frozen=True)
class Step:
    name: str  # of its folder
    inputs: Inputs = field(default_factory=dict)
    # What was chosen for settings that the user left open. Another machine or release might choose otherwise.
    defaults: dict[str, Any] = field(default_factory=dict)
    is_precious: bool = True
    size: int = 0  # the bytes that it needs on disk

    def with_inputs(self, **more: Any) -> "Step":
        """For the inputs that are known only once the steps before it are done."""
        return replace(self, inputs=self.inputs | more)


@dataclass(frozen=True)
class Run:
    """All ranks make the same calls, except where a method says otherwise. The first rank makes the changes."""

    output: Output
    ranks: Ranks
    call: Inputs  # from `call_of`
    root: Path  # the output, or its replacement
    resume: bool = False
    keeps_defaults: bool = True
    may_reuse: bool = False  # the steps of the result that is being replaced
    data_was_reread: bool = False  # since an earlier release began the run, so it may have trained on any of it

    @classmethod
    @contextmanager
    def locked(cls, output: Output, ranks: Ranks, call: Inputs, resume: bool = False) -> Iterator["Run"]:
        """Find the run that this call goes on with. `resume` lets that be a replacement without `--overwrite`."""

        def find() -> Path:
            saved_call = read_state(output.replacement).get("call")
            if saved_call and (output.overwrite or resume) and not changes(saved_call, call):
                return output.replacement
            if output.overwrite:
                return output.path
            if output.path.exists() and output.holds != output.command and files_under(output.path):
                raise output.already_exists()
            if saved_call:
                logger.warning("%s holds another, unfinished run, which stays as it is.", output.replacement)
            return output.path

        with ranks.first_enters(output.locked):
            ranks.require_shared(output.scratch)
            yield cls(output, ranks, call, ranks.first(find), resume)

    def defaults(self, **settings: Any) -> dict[str, Any]:
        """Those of the work that this call goes on with, or of its steps with these `settings`. Any rank may ask."""
        state = read_state(self.root)
        if self.output.overwrite:
            starts_again = self.root == self.output.path and not is_unfinished(self.root)
            if starts_again or not self.keeps_defaults or changes(state.get("call", {}), self.call):
                return {}
        found: dict[str, Any] = {}
        for saved in (saved_step(self.root / name) for name in precious_work(self.root)):
            if settings.items() <= saved.get("inputs", {}).get("settings", {}).items():
                found |= saved.get("defaults", {})
        return found

    def as_begun(self, step: Step, other_names: Iterable[str]) -> Step:
        """The step under the name that it had before the command grew, and needed more names to tell steps apart."""
        for name, root in product(other_names, (self.root, self.output.path)):
            inputs = saved_step(root / name).get("inputs") if has_work(root / name) else None
            if inputs and name in steps_of(root) and not changes(inputs, step.inputs):
                return replace(step, name=name)
        return step

    def plan(self, make: Callable[["Run"], tuple[T, list[Step]]], models: Sequence[Checkpoint]) -> tuple[T, list[Step]]:
        """Work that `--overwrite` is about to discard must not decide the defaults, and only a plan shows if it is."""
        if not (self.output.overwrite and self.defaults()):
            return make(self)
        with suppress(DataError):
            plan, steps = make(self)
            if self.ranks.first(lambda: self._outdated(steps, models)).keys().isdisjoint(step.name for step in steps):
                return plan, steps
        return make(replace(self, keeps_defaults=False))

    @contextmanager
    def doing(self, steps: Sequence[Step], models: Sequence[Checkpoint] = ()) -> Iterator["Run"]:
        """Check all the steps against what is stored, and give the run in which to do them. `models` are its inputs."""
        run = replace(self.ranks.first(lambda: self._begin(steps, models)), ranks=self.ranks)
        try:
            yield run
        finally:
            if self.ranks.index == 0:
                run._remove_if_unused()
        if run.root != self.output.path:
            self.ranks.each(lambda: None)  # no rank may still be reading the replacement
            self.ranks.first(self.output.adopt_replacement)

    def _begin(self, steps: Sequence[Step], models: Sequence[Checkpoint]) -> "Run":
        run = self._in_place_or_beside(steps, models) if self.output.overwrite else self
        outdated = run._outdated(steps, models)
        for name, reasons in outdated.items():
            run._require_overwrite(name, reasons)
        require_space(run.root, sum(s.size for s in steps if s.name in outdated or not has_work(run.folder(s))))

        run._discard(outdated, steps)
        if precious_work(run.root):
            logger.info("Going on with the run in %s.", run.root)

        state = read_state(run.root)
        state |= {"command": self.output.command, "call": self.call, "steps": {s.name: s.is_precious for s in steps}}
        was_reread = Inherited.settle(state, _data_of(steps), run.root, is_kept=not outdated)
        write_state(run.root, state, self.scratch)
        return replace(run, data_was_reread=was_reread)

    def _in_place_or_beside(self, steps: Sequence[Step], models: Sequence[Checkpoint]) -> "Run":
        """Under `--overwrite`. If nothing precious has changed, the user wants it done again, so nothing is reused."""
        in_place = replace(self, root=self.output.path)
        folders = [in_place.root, *(in_place.root / name for name in precious_work(in_place.root))]
        folders += [in_place.folder(step) for step in steps if step.is_precious]
        is_changed = bool(in_place._outdated(steps, models))
        goes_on = is_unfinished(in_place.root) and self.output.holds == self.output.command and not is_changed
        if self.root == in_place.root and (goes_on or not any(map(is_finished, folders))):
            return in_place
        for folder in (*folders, in_place.root / PROGRESS_FOLDER, *map(in_place.folder, steps)):
            if folder.is_symlink():
                raise OutputError(f"{folder} is a link, so it cannot be replaced in one step. Choose another output.")
        self.output.announce_discard()
        may_reuse = is_changed and not Inherited.of(read_state(in_place.root))
        return replace(self, root=self.output.replacement, may_reuse=may_reuse)

    def _outdated(self, steps: Sequence[Step], models: Sequence[Checkpoint]) -> dict[str, list[str]]:
        """The work that may not be lost unasked and that these steps would not keep, with the reasons."""
        inherited = Inherited.of(read_state(self.root))
        of_all = []
        if inherited:
            of_all = inherited.changes(_data_of(steps), self.call, models, self.output.overwrite, self.resume)
        found = {name: [f"this command would not make {name}"] for name in precious_work(self.root)}
        for step in steps:
            folder = self.folder(step)
            if has_work(folder) and "inputs" not in saved_step(folder):
                found[step.name] = [f"another command wrote {folder}"]
            elif has_work(folder) and step.is_precious:
                found[step.name] = changes(saved_step(folder)["inputs"], step.inputs) or of_all
        return {name: reasons for name, reasons in found.items() if reasons}

    def _require_overwrite(self, name: str, reasons: list[str]) -> None:
        if not self.output.overwrite:
            raise SettingsError(
                f"Cannot go on with the run in {self.root / name}: {'; '.join(reasons)}. "
                "Restore that, or replace it with --overwrite."
            )

    def _discard(self, outdated: Collection[str], steps: Sequence[Step]) -> None:
        is_other_command = read_state(self.root).get("command") != self.output.command
        if outdated or (is_other_command and has_work(self.root)):
            logger.warning("The unfinished run in %s is discarded.", self.root)
        dropped = steps_of(self.root).keys() - {step.name for step in steps}
        for name in {*outdated, *dropped}:
            self.remove(Step(name))
        if is_other_command:
            self.output.remove(self.root, progress_files(self.root))

    def _remove_if_unused(self) -> None:
        """A run that failed before it saved anything leaves nothing, unless the user has added files."""
        folders = [self.root / name for name in steps_of(self.root)]
        if any(has_work(folder) or (folder / SCORES_FOLDER).exists() for folder in folders):
            return
        if self.ranks.count > 1 and _TOO_MUCH in read_state(self.root):  # the next start needs it
            return
        ours = written_files(self.root)
        if ours == {self.root / name for name in files_under(self.root)}:
            delete(ours, self.root.parent)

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

    def is_done(self, step: Step, may_reuse: bool = True) -> bool:
        """Whether the step has a result for these inputs, if need be from the run that is being replaced."""

        def find() -> bool:
            folder = self.folder(step)
            earlier = self.final_folder(step)
            if step.is_precious and has_work(folder):
                self._require_same(step, saved_step(folder)["inputs"], step.inputs)
            if self.may_reuse and may_reuse and not has_work(folder) and _holds(earlier, step):
                with self.output.staging(folder, step_files(folder)) as staged:
                    for path in step_files(earlier):
                        link(path, staged / path.relative_to(earlier))
            return _holds(folder, step)

        return self.ranks.first(find)

    def _require_same(self, step: Step, saved: Inputs, inputs: Inputs) -> None:
        if reasons := changes(saved, inputs):
            self._require_overwrite(step.name, reasons)
            logger.warning("The work in %s is discarded: %s.", self.folder(step), "; ".join(reasons))
            self.remove(step)

    def keep_progress(self, step: Step, conditions: Inputs | None = None) -> Path:
        """Give the folder for a step's progress. That depends on `conditions`, though the step's result does not."""

        def begin() -> None:
            folder = self.folder(step)
            if conditions and has_work(folder):
                self._require_same(step, read_state(folder).get("conditions", {}), conditions)
            own = {"inputs": step.inputs, "defaults": step.defaults, "conditions": conditions or {}}
            write_state(folder, read_state(folder) | own, self.scratch)

        self.ranks.first(begin)
        return self.folder(step) / PROGRESS_FOLDER

    def too_much(self, memory: int) -> float:
        """The least estimate of memory with which this run has run out, on a device that has `memory`."""
        return read_state(self.root).get(_TOO_MUCH, {}).get(str(memory), math.inf)

    def note_too_much(self, memory: int, estimate: float) -> None:
        """Any rank may call this by itself."""
        with suppress(FileNotFoundError):  # the first rank has noted it too, and left
            write_state(self.root, read_state(self.root) | {_TOO_MUCH: {memory: estimate}}, self.scratch)

    def kept(self, step: Step, inputs: Inputs, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A small part of a step, which is found again by its own inputs. Any rank may call this by itself."""
        name = f"{SCORES_FOLDER}/{digest_of(inputs)}.json"
        path = self.folder(step) / name
        earlier = self.final_folder(step) / name
        if not path.exists():
            value = read_object(earlier) if self.may_reuse and earlier.exists() else compute()
            replace_object(path, value, self.scratch)
        return read_object(path)

    @contextmanager
    def writing(self, step: Step, record: dict[str, Any]) -> Iterator[Path]:
        """Stage the step's result. The block may add to `record`. Only one rank calls this."""
        folder = self.folder(step)
        with self.output.staging(folder, step_files(folder) - progress_files(folder)) as staged:
            yield staged
            write_record(staged, record | {"inputs": step.inputs, "defaults": step.defaults})

    def remove(self, step: Step, only_progress: bool = False) -> None:
        """Only one rank calls this."""
        folder = self.folder(step)
        files = progress_files(folder) if only_progress else step_files(folder)
        self.output.remove(folder, files - {self.root / RUN_FILE})


def _holds(folder: Path, step: Step) -> bool:
    saved = saved_step(folder) if is_finished(folder) else {}
    return "inputs" in saved and not changes(saved["inputs"], step.inputs)


def _data_of(steps: Sequence[Step]) -> Any:
    return next((step.inputs["data"] for step in steps if "data" in step.inputs), None)
