"""Tells whether a file has been touched, without reading it, and whether its content has changed."""

import hashlib
from pathlib import Path


def stamp_of(path: Path) -> str | None:
    """It has the time of the last change of status too, which no program can set back. `None` if there is no file."""
    try:
        found = path.stat()
    except OSError:
        return None
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
