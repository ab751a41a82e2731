"""The folder that a command writes. It has one writer, and a result appears in it whole or not at all."""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffattn.errors import OutputError
from diffattn.runs import locking
from diffattn.runs.disk import beside, explaining_errors, finish_swap, link, require_space
from diffattn.runs.migration import migrate
from diffattn.runs.ownership import own_files, step_files, written_files
from diffattn.runs.replacing import put_in_place
from diffattn.runs.state import ITSELF, RUN_FILE, is_output, is_unfinished, read_state, steps_of
from diffattn.weights.record import files_under, write_record

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Output:
    path: Path
    overwrite: bool
    command: str | None  # given for a long command, whose run can go on in a folder that is not empty

    @classmethod
    def at(
        cls, path: str | os.PathLike[str], overwrite: bool, reads: Iterable[Path] = (), command: str | None = None
    ) -> "Output":
        """Refuse a folder that the command may not write. This changes nothing."""
        output = cls(Path(os.path.realpath(os.path.expanduser(path))), overwrite, command)
        for source in (Path(os.path.realpath(folder)) for folder in reads):
            if output.path.is_relative_to(source) or source.is_relative_to(output.path):
                raise OutputError(f"The output {output.path} overlaps the input {source}. Choose a separate folder.")
        if os.path.ismount(output.path) or Path.cwd().is_relative_to(output.path):
            raise OutputError(
                f"{output.path} is a mount point or holds the working directory. Name a folder inside it."
            )
        output._check_content()
        return output

    def _check_content(self) -> None:
        if not os.path.exists(self.path):
            return
        if not self.path.is_dir():
            raise OutputError(f"{self.path} is a file. Choose another output folder.")
        if all(path.is_dir() for path in self.path.rglob("*")):
            return
        if not is_output(self.path):
            raise OutputError(
                f"{self.path} already exists and diffattn did not write it, so not even --overwrite replaces it. "
                "Choose another folder."
            )
        if not (self.overwrite or self.command):
            raise self.already_exists()

    def already_exists(self) -> OutputError:
        if (self.path / RUN_FILE).exists() and not read_state(self.path):
            return OutputError(f"{self.path / RUN_FILE} is damaged, or its `format` needs a later diffattn.")
        return OutputError(f"{self.path} already exists. Pass --overwrite to replace it, or choose another folder.")

    @property
    def holds(self) -> str | None:
        """The long command whose run is here."""
        return read_state(self.path).get("command")

    @property
    def replacement(self) -> Path:
        return locking.replacement_of(self.path)

    @property
    def scratch(self) -> Path:
        """A folder on the same disk, which lasts as long as the lock."""
        return beside(self.path, "scratch")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Become the only writer, clear what a killed one left, and bring an earlier release's run up to date."""
        with explaining_errors(self.path), locking.locked(self.path):
            try:
                self._clear()
                self._check_content()
                self.scratch.mkdir()
                migrate(self.path, self.scratch)
                yield
            finally:
                with suppress(OSError):
                    self._clear()

    def _clear(self) -> None:
        for run in (self.path, self.replacement):
            finish_swap(run)
            for name in steps_of(run):
                finish_swap(run / name)
        for role in ("tmp", "scratch"):
            shutil.rmtree(beside(self.path, role), ignore_errors=True)

    @contextmanager
    def staging(self, folder: Path, replaced: set[Path]) -> Iterator[Path]:
        """An empty folder to fill. If the block ends well, it takes the place of `folder`, which loses `replaced`."""
        staged = beside(self.path, "tmp")
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir()
        yield staged
        put_in_place(staged, folder, replaced)

    @contextmanager
    def writing(self, record: dict[str, Any], size: int = 0) -> Iterator[Path]:
        """Stage the result of a command that has one short step, and so keeps no progress."""
        require_space(self.path, size)
        self.announce_discard()
        with self.staging(self.path, own_files(self.path)) as staged:
            yield staged
            write_record(staged, record)

    def announce_discard(self) -> None:
        if is_unfinished(self.path):
            logger.warning("The unfinished run in %s is replaced.", self.path)

    def adopt_replacement(self) -> None:
        """A command that makes one model leaves alone the models of a `retrofit` or `pretrain` in its folder."""
        names = steps_of(self.replacement)
        replaced = set().union(*(step_files(self.path / name) for name in names))
        replaced |= own_files(self.path) if ITSELF in names else written_files(self.path)
        with self.staging(self.path, replaced) as staged:
            for name in files_under(self.replacement):  # linked and not moved, so that a kill leaves it whole
                link(self.replacement / name, staged / name)
        self.replacement.rename(self.scratch / "adopted")

    def remove(self, folder: Path, files: set[Path]) -> None:
        """Delete files in one step, so that a kill leaves no part of a result."""
        if files:
            with self.staging(folder, files):
                pass
            with suppress(OSError):
                folder.rmdir()
