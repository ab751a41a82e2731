"""An output folder that appears whole or not at all.

Files are staged in a hidden folder beside OUTPUT, which then takes its place in one rename. `diffattn.json` lists
what was written, so that `--overwrite` can tell it from the user's own files and keep those.
"""

import ctypes
import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from diffattn.checkpoint.json_files import read_object, write_object
from diffattn.errors import CheckpointError, OutputError

RECORD_FILE = "diffattn.json"
RECORD_FORMAT = 1
# A fine-tuning run keeps its state here, inside OUTPUT, before OUTPUT is a model.
CHECKPOINTS_FOLDER = "checkpoints"
RUN_FILE = f"{CHECKPOINTS_FOLDER}/run.json"


def read_record(folder: Path) -> dict[str, Any]:
    """What diffattn noted when it wrote `folder`; empty if it did not write it."""
    if not (folder / RECORD_FILE).is_file():
        return {}
    record = read_object(folder / RECORD_FILE)
    filled: dict[str, Any] = {"source": {}, "steps": []} | record
    match filled:
        case {"format": version, "files": list(), "source": dict(), "steps": list(steps)} if (
            version == RECORD_FORMAT and all(isinstance(step, dict) and "command" in step for step in steps)
        ):
            return record
    raise CheckpointError(f"{folder / RECORD_FILE} is damaged, or its `format` needs a later diffattn.")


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

    def check(self, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
        """Refuse an OUTPUT that may not be written. Changes nothing."""
        for source in (Path(os.path.realpath(path)) for path in inputs):
            if self.path.is_relative_to(source) or source.is_relative_to(self.path):
                raise OutputError(f"The output {self.path} overlaps the input {source}. Choose a separate folder.")
        if os.path.ismount(self.path) or Path.cwd().is_relative_to(self.path):
            raise OutputError(f"{self.path} is a mount point or holds the working directory. Name a folder inside it.")
        if not os.path.exists(self.path):
            return
        if not self.path.is_dir():
            raise OutputError(f"{self.path} is a file. Choose another output folder.")
        if not any(self.path.iterdir()):
            return
        if not (self.path / RECORD_FILE).is_file() and not (self.path / RUN_FILE).is_file():
            raise OutputError(
                f"{self.path} already exists and diffattn did not write it, so not even --overwrite replaces it. "
                "Choose another folder."
            )
        if not overwrite:
            resume = ", --resume to continue its training" if (self.path / RUN_FILE).is_file() else ""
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
        """Become the only writer, and clear what a killed one left. The lock dies with its process."""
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
        """A folder to fill, which becomes OUTPUT if the block ends well. Use inside `locked`."""
        staging = self._beside("tmp")
        staging.mkdir()
        yield staging
        write_object(staging / RECORD_FILE, {"format": RECORD_FORMAT, **record, "files": _files_under(staging)})
        if self.path.exists():
            self._replace_with(staging, keep_run)
        else:
            staging.rename(self.path)

    def clear(self) -> None:
        """Remove what diffattn wrote here, config first, and the folder if nothing else is in it."""
        if not self.path.is_dir():
            return
        ours = set(map(str, read_record(self.path).get("files", [])))
        for name in sorted(ours & set(_files_under(self.path)), key=lambda name: name != "config.json"):
            (self.path / name).unlink()
        if set(_files_under(self.path)) <= {RECORD_FILE}:
            shutil.rmtree(self.path.rename(self.scratch() / "cleared"))

    def scratch(self) -> Path:
        """A folder on OUTPUT's disk that goes away with the lock. Use inside `locked`."""
        self._beside("scratch").mkdir(exist_ok=True)
        return self._beside("scratch")

    def _recover(self) -> None:
        if self._beside("old").exists() and not self.path.exists():
            self._beside("old").rename(self.path)
        for role in ("tmp", "old", "scratch"):
            shutil.rmtree(self._beside(role), ignore_errors=True)

    def _replace_with(self, staging: Path, keep_run: bool) -> None:
        ours = {RECORD_FILE, *map(str, read_record(self.path).get("files", []))}
        for name in _files_under(staging):  # on disk before the earlier output is given up
            with (staging / name).open("rb+") as stream:
                os.fsync(stream.fileno())
        drop_run = not keep_run and (self.path / RUN_FILE).is_file()
        for name in _files_under(self.path):
            if name not in ours and not (drop_run and name.startswith(CHECKPOINTS_FOLDER + "/")):
                self._carry_over(name, staging)
        shutil.copymode(self.path, staging)
        if not _exchange(staging, self.path):
            self.path.rename(self._beside("old"))  # `_recover` puts it back if the next rename never happens
            staging.rename(self.path)

    def _carry_over(self, name: str, staging: Path) -> None:
        old, new = self.path / name, staging / name
        if os.path.lexists(new) or name in ("model.safetensors", "adapter_config.json"):  # these would win on loading
            raise OutputError(f"diffattn did not write {old}, and it is in the way of the new model. Move it away.")
        new.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(old, new, follow_symlinks=False)
        except (OSError, NotImplementedError):
            shutil.copy2(old, new, follow_symlinks=False)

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


def _files_under(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can: renameat2(AT_FDCWD, …, RENAME_EXCHANGE)."""
    try:
        return ctypes.CDLL(None).renameat2(-100, bytes(first), -100, bytes(second), 2) == 0
    except (AttributeError, OSError, TypeError):
        return False
