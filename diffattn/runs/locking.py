"""One writer at a time, for a folder and all that is inside it. A lock is released if its process dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from diffattn.errors import OutputError
from diffattn.runs.disk import beside

REPLACEMENT_SUFFIX = ".diffattn-new"
_PATIENCE = 0.2  # seconds, since another process may hold a lock only to see whether it is free


def replacement_of(output: Path) -> Path:
    """Where a long command builds what will take the place of `output`. The two share a lock."""
    return output.with_name(output.name + REPLACEMENT_SUFFIX)


@contextmanager
def locked(output: Path) -> Iterator[None]:
    _require_no_writer_nearby(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    path = _lock_file(output)
    with _holding(path, output):
        if not path.exists():  # its last holder removed it just now, so others cannot see this lock
            raise _busy(output)
        try:
            _require_no_writer_nearby(output)  # of two that started together, at least one now sees the other
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def _require_no_writer_nearby(output: Path) -> None:
    around = map(_lock_file, output.parents)
    within = [lock for folder in (output, replacement_of(output)) for lock in folder.rglob(".*.diffattn-lock")]
    for other in filter(os.path.exists, [*around, *within]):
        with suppress(PermissionError), _holding(other, output):
            pass


def _lock_file(folder: Path) -> Path:
    return beside(folder.parent / folder.name.removesuffix(REPLACEMENT_SUFFIX), "lock")


@contextmanager
def _holding(path: Path, output: Path) -> Iterator[None]:
    lock = FileLock(path, timeout=_PATIENCE)
    try:
        lock.acquire()
    except Timeout:
        raise _busy(output) from None
    try:
        yield
    finally:
        lock.release()


def _busy(output: Path) -> OutputError:
    return OutputError(
        f"Another process is writing {output}, or a folder around or inside it. Wait for it, or choose another folder."
    )
