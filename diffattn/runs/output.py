"""An output folder that appears whole or not at all.

Files are staged in a hidden folder beside OUTPUT, which then takes its place in one rename. The user's own files are
carried over into it first.
"""

import ctypes
import errno
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from diffattn.errors import OutputError
from diffattn.runs.ownership import (
    CHECKPOINTS_FOLDER,
    REPLACEMENT_FOLDER,
    STAGED_COMMANDS,
    is_output,
    is_unfinished,
    run_command,
    with_stages,
    written_files,
)
from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.record import CARD_FILE, card_digest, files_under, read_record, write_record

logger = logging.getLogger(__name__)


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


@dataclass(frozen=True)
class Output:
    path: Path

    @classmethod
    def at(cls, output: str | os.PathLike[str]) -> "Output":
        return cls(Path(os.path.realpath(os.path.expanduser(output))))

    def _beside(self, role: str) -> Path:
        return self.path.parent / f".{self.path.name}.diffattn-{role}"

    def check(self, overwrite: bool, inputs: Iterable[Path] = (), command: str = "") -> None:
        """Refuse an OUTPUT that `command` may not write. Changes nothing."""
        for source in (Path(os.path.realpath(path)) for path in inputs):
            if self.path.is_relative_to(source) or source.is_relative_to(self.path):
                raise OutputError(f"The output {self.path} overlaps the input {source}. Choose a separate folder.")
        if os.path.ismount(self.path) or Path.cwd().is_relative_to(self.path):
            raise OutputError(f"{self.path} is a mount point or holds the working directory. Name a folder inside it.")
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
        if not overwrite:
            runs = [run_command(folder) for folder in (self.path, self.path / REPLACEMENT_FOLDER)]
            resume = ", --resume to continue its training" if command == "finetune" and command in runs else ""
            raise OutputError(
                f"{self.path} already exists. Pass --overwrite to replace it{resume}, or choose another folder."
            )

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.path, *self.path.parents) if os.path.exists(path))).free

    def require_space(self, needed: int) -> None:
        if needed > (free := self.free_bytes()):
            raise OutputError(
                f"{self.path} needs {format_bytes(needed)}, and its disk has {format_bytes(free)} free. "
                "Free some space, or write to another disk."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Become the only writer, and clear what a killed writer left. The lock is released if the process dies."""
        lock_path = self._beside("lock")
        lock = FileLock(lock_path, timeout=0)
        with self._disk_errors():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
                if not lock_path.exists():  # its last holder removed it just now, so others cannot see this lock
                    lock.release()
                    raise Timeout(str(lock_path))
            except Timeout:
                raise OutputError(
                    f"Another process is writing {self.path}. Wait for it, or choose another folder."
                ) from None
            try:
                self._recover()
                yield
            finally:
                with suppress(OSError):
                    self._recover()
                with suppress(OSError):
                    lock_path.unlink()
                lock.release()

    @contextmanager
    def staged(self, record: dict[str, Any], keep_run: bool = False) -> Iterator[Path]:
        """A folder to fill, which becomes OUTPUT if the block ends well. Use inside `locked`.

        `record` is written when the block ends, so the block may add to it.
        """
        if not keep_run:
            self.announce_discard()
        staging = self._beside("tmp")
        staging.mkdir()
        yield staging
        write_record(staging, record)
        if not self.path.exists():
            staging.rename(self.path)
            return
        kept = self.path / CHECKPOINTS_FOLDER
        ours = written_files(self.path, stages=False)
        self._replace_with(staging, {path for path in ours if not (keep_run and path.is_relative_to(kept))})

    def adopt_replacement(self) -> None:
        """Put the finished replacement in OUTPUT's place, in one step. Use inside `locked`."""
        replacement, staging = self.path / REPLACEMENT_FOLDER, self._beside("tmp")
        names = files_under(replacement)
        for name in names:  # linked and not moved, so that a kill leaves the replacement as it is
            link(replacement / name, staging / name)
        replaced = written_files(self.path, stages=run_command(replacement) in STAGED_COMMANDS)
        self._replace_with(staging, replaced | {replacement / name for name in names})

    def announce_discard(self) -> None:
        for folder in (self.path, self.path / REPLACEMENT_FOLDER):
            if is_unfinished(folder) or (folder != self.path and is_output(folder)):
                logger.warning("The unfinished run of `%s` in %s is discarded.", run_command(folder), folder)

    def scratch(self) -> Path:
        """A folder on OUTPUT's disk that goes away with the lock. Use inside `locked`."""
        self._beside("scratch").mkdir(exist_ok=True)
        return self._beside("scratch")

    def _recover(self) -> None:
        if self._beside("old").exists() and not self.path.exists():
            self._beside("old").rename(self.path)
        for role in ("tmp", "old", "scratch"):
            shutil.rmtree(self._beside(role), ignore_errors=True)

    def _replace_with(self, staging: Path, replaced: set[Path]) -> None:
        for name in files_under(staging):  # on disk before the earlier output is given up
            if not (staging / name).is_symlink():
                sync(staging / name)
        models = {folder for folder in with_stages(staging) if (folder / CONFIG_FILE).exists()}
        for old in self.path.rglob("*"):
            if old not in replaced:
                self._carry_over(old, staging / old.relative_to(self.path), models)
        for folder in with_stages(self.path):
            if folder / CARD_FILE in replaced and card_digest(folder) != read_record(folder).get("card"):
                self._keep_card(folder, staging / folder.relative_to(self.path))
        shutil.copymode(self.path, staging)
        if not _exchange(staging, self.path):
            self.path.rename(self._beside("old"))  # `_recover` puts it back if the next rename never happens
            staging.rename(self.path)

    @staticmethod
    def _carry_over(old: Path, new: Path, models: set[Path]) -> None:
        if old.is_dir() and not old.is_symlink():
            if not any(old.iterdir()) and not old.name.startswith(".") and not os.path.lexists(new):
                new.mkdir(parents=True)
            return
        wins_on_loading = old.name in ("model.safetensors", "adapter_config.json") and new.parent in models
        if os.path.lexists(new) or wins_on_loading:
            raise OutputError(f"diffattn did not write {old}, and it is in the way of the new result. Move it away.")
        link(old, new)

    @staticmethod
    def _keep_card(old: Path, new: Path) -> None:
        names = (f"README.earlier{number if number > 1 else ''}.md" for number in count(1))
        name = next(name for name in names if not os.path.lexists(new / name))
        link(old / CARD_FILE, new / name)
        logger.warning("The earlier model card may hold edits of yours, so it is kept as %s.", old / name)

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise OutputError(
                    f"The disk filled up while writing {self.path}. Free some space and rerun."
                ) from error
            if error.errno is None:
                raise
            raise OutputError(f"Cannot write {self.path}: {error.strerror} ({error.filename}).") from error


@contextmanager
def system_scratch() -> Iterator[Path]:
    """A temporary folder for a dry run, which may write nothing beside its output."""
    try:
        with tempfile.TemporaryDirectory(prefix="diffattn-") as folder:
            yield Path(folder)
    except OSError as error:
        raise OutputError(
            f"Cannot write to the system's temporary folder: {error.strerror}. "
            "Free some space there, or set TMPDIR to a folder on another disk."
        ) from error


def sync(path: Path) -> None:
    with path.open("rb+" if os.name == "nt" else "rb") as stream:  # Windows flushes only what it may write
        os.fsync(stream.fileno())


def link(old: Path, new: Path) -> None:
    new.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(old, new, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(old, new, follow_symlinks=False)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can: renameat2(AT_FDCWD, …, RENAME_EXCHANGE)."""
    try:
        return ctypes.CDLL(None).renameat2(-100, bytes(first), -100, bytes(second), 2) == 0
    except (AttributeError, OSError, TypeError):
        return False
