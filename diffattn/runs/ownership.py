"""Tells the files that diffattn wrote in an output folder from the user's. Only the former are ever deleted."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from diffattn.runs.state import DATA_FOLDER, PROGRESS_FOLDER, RUN_FILE, checkpoint_folders, steps_of
from diffattn.weights.location import CONFIG_FILE, TRAINER_STATE
from diffattn.weights.record import RECORD_FILE, files_under, read_record

_PROGRESS = re.compile(r"run\.json|log\.jsonl|\.partial/.*|scores/[0-9a-f]{64}\.json")
# What a killed command leaves beside its output, which may be inside this one.
_TEMPORARY = re.compile(r"\.[\w.+-]+\.diffattn-(lock|(tmp|scratch)/.*)")


def recorded_files(folder: Path) -> set[Path]:
    """Those of a finished step or of a training checkpoint."""
    record = read_record(folder)
    listed = {RECORD_FILE, *map(str, record["files"])} if record else set()
    return {folder / name for name in files_under(folder) if name in listed}  # a record cannot reach outside


def progress_files(step: Path) -> set[Path]:
    if not (step / RUN_FILE).is_file():
        return set()
    progress = step / PROGRESS_FOLDER
    files = {progress / name for name in files_under(progress) if _PROGRESS.fullmatch(name)}
    return files.union(*map(recorded_files, checkpoint_folders(step)))


def step_files(step: Path) -> set[Path]:
    temporary = {step / name for name in files_under(step) if _TEMPORARY.fullmatch(name)}
    return recorded_files(step) | progress_files(step) | temporary


def own_files(run: Path) -> set[Path]:
    """Those of the folder itself and its prepared data, without the models of the run in it."""
    return step_files(run).union(*(step_files(run / name) for name in steps_of(run) if name.startswith(DATA_FOLDER)))


def written_files(run: Path) -> set[Path]:
    """Those of the folder itself, and of the steps of the run in it."""
    return step_files(run).union(*(step_files(run / name) for name in steps_of(run)))


def delete(files: Iterable[Path], within: Path) -> None:
    """Delete files, and the folders below `within` that this empties.

    The order makes a kill harmless. What marks a model or a checkpoint as whole goes first. What marks the other files
    as ours goes last, and the deepest first.
    """
    order = {CONFIG_FILE: -1, TRAINER_STATE: -1, RECORD_FILE: 1, Path(RUN_FILE).name: 2}
    for path in sorted(files, key=lambda path: (order.get(path.name, 0), -len(path.parts))):
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for parent in path.relative_to(within).parents[:-1]:
                (within / parent).rmdir()
