"""Tells the files that diffattn wrote in an output folder from the user's. Only the former are ever deleted."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffattn.errors import CheckpointError
from diffattn.weights.json_files import read_object
from diffattn.weights.location import CONFIG_FILE, TRAINER_STATE
from diffattn.weights.record import RECORD_FILE, files_under, read_record

# A long command keeps its state here, inside OUTPUT, before OUTPUT holds a result.
CHECKPOINTS_FOLDER = "checkpoints"
RUN_FILE = f"{CHECKPOINTS_FOLDER}/run.json"
# Where OUTPUT holds a result already, the next one is built here, as an output folder of its own.
REPLACEMENT_FOLDER = f"{CHECKPOINTS_FOLDER}/replacement"
# These commands write an output folder of its own for each of their stages, and the report last.
STAGED_COMMANDS, REPORT_STAGE = ("retrofit", "pretrain"), "report"
STAGE_NAME = re.compile(r"\w[\w.+-]*")

# What a killed writer leaves beside its folder.
_TEMPORARY = re.compile(r"\.[\w.+-]+\.diffattn-(lock|(tmp|scratch)/.*)")
# The training checkpoints of run format 1 have no list of their files.
_TRAINERS_FILES = re.compile(
    r"README\.md|adapter_config\.json|(adapter_)?model\.safetensors|trainer_state\.json|training_args\.bin"
    r"|(optimizer|scheduler)\.(pt|bin)|rng_state(_\d+)?\.pth|latest|zero_to_fp32\.py"
    r"|(pytorch_model_fsdp_\d+|optimizer_\d+|global_step\d+)/.*"
)


def is_output(folder: Path) -> bool:
    return os.path.isfile(folder / RECORD_FILE) or os.path.isfile(folder / RUN_FILE)


def _run(folder: Path) -> dict[str, Any]:
    try:
        return read_object(folder / RUN_FILE)
    except CheckpointError:  # absent or damaged; `--overwrite` must still be able to replace it
        return {}


def _settings(folder: Path) -> dict[str, Any]:
    return settings if isinstance(settings := _run(folder).get("settings"), dict) else {}


def run_command(folder: Path) -> str | None:
    return _run(folder).get("command")


def with_stages(folder: Path) -> list[Path]:
    """A list of `folder` and, if it holds a run in stages, the folders of those."""
    match _run(folder):
        case {"command": "retrofit"}:
            names = ["converted", "model", *["control"] * bool(_settings(folder).get("control")), REPORT_STAGE]
        case {"command": "pretrain", "stages": list(listed)}:
            names = [name for name in map(str, listed) if STAGE_NAME.fullmatch(name)]  # none can reach outside
        case _:
            names = []
    return [folder, *(folder / name for name in names)]


def holds_result(folder: Path) -> bool:
    return any((part / RECORD_FILE).is_file() for part in with_stages(folder))


def is_unfinished(folder: Path) -> bool:
    last = folder / REPORT_STAGE if run_command(folder) in STAGED_COMMANDS else folder
    return (folder / RUN_FILE).is_file() and not (last / RECORD_FILE).is_file()


def checkpoint_folders(folder: Path) -> list[Path]:
    """The checkpoints of an output, oldest first. Some may be damaged, or hold only the user's files."""
    found = (folder / CHECKPOINTS_FOLDER).glob("checkpoint-*")
    return sorted((path for path in found if re.fullmatch(r"checkpoint-\d+", path.name)), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def checkpoint_files(checkpoint: Path) -> set[Path]:
    if _run(checkpoint.parents[1]).get("format") == 1 and not (checkpoint / RECORD_FILE).exists():
        return {checkpoint / name for name in files_under(checkpoint) if _TRAINERS_FILES.fullmatch(name)}
    return _recorded_files(checkpoint)


def _recorded_files(folder: Path) -> set[Path]:
    record = read_record(folder)
    listed = {RECORD_FILE, *map(str, record["files"])} if record else set()
    return {folder / name for name in files_under(folder) if name in listed}  # a record cannot reach outside


def _progress_files(folder: Path) -> str:
    """A pattern for the files that a run keeps in `checkpoints/`, other than its training checkpoints."""
    match run_command(folder), _settings(folder).get("tasks"):
        case "evaluate", list(tasks):
            parts = "|".join(re.escape(str(part)) for part in ("costs", *tasks))
            return rf"run\.json|\d{{1,3}}-({parts})(-off|-collapsed)?\.(json|partial)"
        case command, _ if command in STAGED_COMMANDS:
            return r"run\.json"
    return r"run\.json|log\.jsonl|\.partial/.*"


def written_files(folder: Path, stages: bool = True) -> set[Path]:
    """The files that diffattn wrote in `folder`. With `stages`, that includes those of a run's stages."""
    files = _recorded_files(folder)
    for stage in with_stages(folder)[1:] if stages else ():
        files |= written_files(stage)
    if (folder / REPLACEMENT_FOLDER).is_dir():
        files |= written_files(folder / REPLACEMENT_FOLDER)
    progress = folder / CHECKPOINTS_FOLDER
    if (folder / RUN_FILE).is_file():
        pattern = _progress_files(folder)
        files |= {progress / name for name in files_under(progress) if re.fullmatch(pattern, name)}
        files = files.union(*map(checkpoint_files, checkpoint_folders(folder)))
    return files | {at / name for at in (folder, progress) for name in files_under(at) if _TEMPORARY.fullmatch(name)}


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
