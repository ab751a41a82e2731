"""Changes on disk that a kill cannot leave half made, and what to say when the disk refuses one."""

import ctypes
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from diffattn.errors import DiffAttnError, OutputError
from diffattn.weights.json_files import write_object

_FULL = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def require_space(folder: Path, needed: int) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise OutputError(
            f"{folder} needs {format_bytes(needed)}, and its disk has {format_bytes(free)} free. "
            "Free some space, or write to another disk."
        )


@contextmanager
def explaining_errors(output: Path) -> Iterator[None]:
    try:
        yield
    except DiffAttnError:
        raise
    except Exception as error:  # the libraries that are written in Rust have only the system's words for it
        if any(words in str(error) for words in _FULL):
            raise OutputError(f"The disk filled up while writing {output}. Free some space and rerun.") from error
        if not isinstance(error, OSError) or error.errno is None:
            raise
        path = str(error.filename or output)
        if ".diffattn-" in path or output.is_relative_to(path) or Path(path).is_relative_to(output):
            raise OutputError(f"Cannot write {output}: {error.strerror} ({path}).") from error
        raise DiffAttnError(f"Cannot read {path}: {error.strerror}.") from error


@contextmanager
def system_scratch() -> Iterator[Path]:
    """A temporary folder for a command that has no output on disk."""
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


def replace_object(path: Path, value: dict[str, Any], scratch: Path) -> None:
    """Write a JSON file in one step, if `scratch` is on the same disk. One that holds the value is left alone."""
    fresh = scratch / f"{uuid4().hex}-{path.name}"
    write_object(fresh, value)
    if os.path.isfile(path) and path.read_bytes() == fresh.read_bytes():
        return fresh.unlink()
    sync(fresh)
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(fresh, path)


def link(old: Path, new: Path) -> None:
    new.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(old, new, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(old, new, follow_symlinks=False)


def beside(folder: Path, role: str) -> Path:
    return folder.parent / f".{folder.name}.diffattn-{role}"


def swap(new: Path, folder: Path) -> None:
    """Put `new` in the place of `folder`, and delete what was there. Outside Linux, that takes two renames."""
    if _exchange(new, folder):
        shutil.rmtree(new, ignore_errors=True)
        return
    folder.rename(beside(folder, "old"))
    new.rename(folder)
    finish_swap(folder)


def finish_swap(folder: Path) -> None:
    """A swap in two renames may have been killed between them, or after them."""
    old = beside(folder, "old")
    if old.exists() and not folder.exists():
        old.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can: renameat2(AT_FDCWD, …, RENAME_EXCHANGE)."""
    try:
        return ctypes.CDLL(None).renameat2(-100, bytes(first), -100, bytes(second), 2) == 0
    except (AttributeError, OSError, TypeError):
        return False
