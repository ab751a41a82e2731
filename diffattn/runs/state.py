"""What a folder says of the run or the step in it.

A finished step has its inputs in its `diffattn.json`. Until then they are in `checkpoints/run.json`, beside its
progress. That file of a run's own folder also has the command, the plan and the names of the steps.
"""

import os
import re
from pathlib import Path
from typing import Any

from diffattn.errors import CheckpointError
from diffattn.runs.disk import replace_object
from diffattn.weights.json_files import read_object
from diffattn.weights.location import TRAINER_STATE
from diffattn.weights.record import RECORD_FILE, read_record

RUN_FORMAT = 5
PROGRESS_FOLDER = "checkpoints"
RUN_FILE = f"{PROGRESS_FOLDER}/run.json"
SCORES_FOLDER = f"{PROGRESS_FOLDER}/scores"
ITSELF = "."  # the name of a step that fills the run's own folder
DATA_FOLDER = f"{PROGRESS_FOLDER}/data"  # of a run whose prepared data is no result in itself
FOLDER_NAME = r"\w[\w.+-]*"

_STEP_NAME = re.compile(rf"\.|{FOLDER_NAME}|{DATA_FOLDER}(-\d+)?")  # none can reach outside


def read_state(folder: Path) -> dict[str, Any]:
    """Empty if the file is absent, damaged or of a later format, since `--overwrite` must be able to replace it."""
    try:
        state = read_object(folder / RUN_FILE)
    except CheckpointError:
        return {}
    match {"steps": {}} | state:
        case {"format": int(version), "steps": dict()} if version <= RUN_FORMAT:
            return state
    return {}


def write_state(folder: Path, state: dict[str, Any], scratch: Path) -> None:
    replace_object(folder / RUN_FILE, dict(sorted((state | {"format": RUN_FORMAT}).items())), scratch)


def is_output(folder: Path) -> bool:
    return is_finished(folder) or os.path.isfile(folder / RUN_FILE)


def is_finished(step: Path) -> bool:
    return os.path.isfile(step / RECORD_FILE)


def has_work(step: Path) -> bool:
    """Whether starting the step again would lose something."""
    return is_finished(step) or any((path / TRAINER_STATE).exists() for path in checkpoint_folders(step))


def saved_step(step: Path) -> dict[str, Any]:
    """It has the step's `inputs`, unless the folder is no step of a long command."""
    return read_record(step) or read_state(step)


def steps_of(run: Path) -> dict[str, bool]:
    """By name and in order, whether each step is precious."""
    return {name: precious for name, precious in read_state(run).get("steps", {}).items() if _STEP_NAME.fullmatch(name)}


def precious_work(run: Path) -> list[str]:
    """The names of the steps that only `--overwrite` may do again."""
    return [name for name, is_precious in steps_of(run).items() if is_precious and has_work(run / name)]


def is_unfinished(run: Path) -> bool:
    *_, last = steps_of(run) or [ITSELF]
    return os.path.isfile(run / RUN_FILE) and not is_finished(run / last)


def checkpoint_folders(step: Path) -> list[Path]:
    """The training checkpoints, oldest first. Some may be damaged, or hold only the user's files."""
    found = (step / PROGRESS_FOLDER).glob("checkpoint-*")
    return sorted((path for path in found if re.fullmatch(r"checkpoint-\d+", path.name)), key=updates_in)


def updates_in(checkpoint: Path) -> int:
    """The optimizer steps that it has behind it."""
    return int(checkpoint.name.removeprefix("checkpoint-"))
