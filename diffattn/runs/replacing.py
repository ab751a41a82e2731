"""Puts a new folder in the place of an earlier output in one step, with the user's own files carried over."""

import logging
import os
import shutil
from itertools import count
from pathlib import Path

from diffattn.errors import OutputError
from diffattn.runs.disk import link, swap, sync
from diffattn.weights.location import ADAPTER_CONFIG_FILE, CONFIG_FILE
from diffattn.weights.record import CARD_FILE, card_digest, files_under, read_record

logger = logging.getLogger(__name__)


def put_in_place(new: Path, folder: Path, replaced: set[Path]) -> None:
    """Of the files in `folder`, those in `replaced` are deleted."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        new.rename(folder)
        return
    for name in files_under(new):  # on disk before the earlier output is given up
        if not (new / name).is_symlink():
            sync(new / name)
    models = {config.parent for config in new.rglob(CONFIG_FILE)}
    for old in folder.rglob("*"):
        if old not in replaced:
            _carry_over(old, new / old.relative_to(folder), models)
    for old in sorted(replaced):
        if old.name == CARD_FILE and old.with_name(CONFIG_FILE) in replaced:
            _keep_if_edited(old, new / old.parent.relative_to(folder))
    shutil.copymode(folder, new)
    swap(new, folder)


def _carry_over(old: Path, new: Path, models: set[Path]) -> None:
    if old.is_dir() and not old.is_symlink():
        if not any(old.iterdir()) and not old.name.startswith(".") and not os.path.lexists(new):
            new.mkdir(parents=True)
        return
    if os.path.lexists(new) and os.path.samestat(old.lstat(), new.lstat()):
        return
    wins_on_loading = old.name in ("model.safetensors", ADAPTER_CONFIG_FILE) and new.parent in models
    if os.path.lexists(new) or wins_on_loading:
        raise OutputError(f"diffattn did not write {old}, and it is in the way of the new result. Move it away.")
    link(old, new)


def _keep_if_edited(card: Path, new_folder: Path) -> None:
    if card_digest(card.parent) == read_record(card.parent).get("card"):
        return
    names = (f"README.earlier{number if number > 1 else ''}.md" for number in count(1))
    name = next(name for name in names if not os.path.lexists(new_folder / name))
    link(card, new_folder / name)
    logger.warning("The earlier model card may hold edits of yours, so it is kept as %s.", card.with_name(name))
