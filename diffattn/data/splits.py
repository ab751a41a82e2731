"""Chooses a folder's files by the split that their names give, with the words that the `datasets` library knows."""

import logging
import re
from pathlib import Path
from typing import Literal

from diffattn.data.account import Account
from diffattn.errors import DataError

logger = logging.getLogger(__name__)

Purpose = Literal["train", "validation", "test"]

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# The splits that serve a purpose, the best first.
_SERVING = {"train": ("train",), "validation": ("validation", "test"), "test": ("test", "validation")}


def split_of(relative: Path) -> str | None:
    """The split that a path names. A folder outranks a file, and a name like `train_test` counts as held out."""
    for name in relative.parts:
        named = {_SPLITS[word] for word in re.split(r"[-._ 0-9]+", name.lower()) if word in _SPLITS}
        for split in ("test", "validation", "train"):
            if split in named:
                return split
    return None


def split_for(purpose: Purpose, names: list[str], source: str) -> str:
    """The split of a `DatasetDict` that serves a purpose."""
    for wanted in _SERVING[purpose]:
        for name in names:
            if split_of(Path(str(name))) == wanted:
                logger.info("%s: using its split %s.", source, name)
                return name
    raise DataError(
        f"{source} has no {' or '.join(_SERVING[purpose])} split among {names}. Give the rows of one split."
    )


def files_for(purpose: Purpose, files: list[Path], folder: Path, account: Account) -> list[Path]:
    """The files that serve a purpose. One that names no split serves any, unless the folder has several splits."""
    splits = {file: split_of(file.relative_to(folder)) for file in files}
    present = set(splits.values())
    serving = [split for split in _SERVING[purpose] if split in present]
    wanted = serving[0] if serving else None
    most_are_named = 2 * list(splits.values()).count(None) <= len(files)
    is_split_up = wanted is not None and len(present - {None}) > 1 and most_are_named
    chosen = [file for file, split in splits.items() if split == wanted or (split is None and not is_split_up)]
    if not chosen:
        raise DataError(
            f"By their names, no file in {folder} is {' or '.join(_SERVING[purpose])} data. "
            f"To use one all the same, give the file itself, such as {files[0]}."
        )
    for file in sorted(splits.keys() - set(chosen)):
        reason = f"by name it is not {wanted or purpose} data. To use a file, give it by itself"
        account.leave_out(file.relative_to(folder).as_posix(), reason)
    return chosen
