"""`Trainer`'s trackers. Each training is a run of its own, and those of one experiment are a group."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.utils import patch_environment

from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError

TENSORBOARD_FOLDER = "tensorboard"


def checked_trackers(names: Sequence[str]) -> list[Any]:
    """Their callbacks. One that is unknown, not installed or not logged in is refused."""
    if not names:
        return []
    from transformers.integrations import get_reporting_integration_callbacks  # slow to import

    try:
        callbacks = [kind() for kind in get_reporting_integration_callbacks(list(names))]
        if "wandb" in names and os.environ.get("RANK", "0") == "0":
            import wandb

            wandb.login()
    except Exception as error:  # each tracker raises its own
        raise SettingsError(f"Cannot report to {', '.join(names)}: {error}") from error
    return callbacks


@dataclass(frozen=True)
class TrackedRun:
    name: str = ""
    experiment: Path | None = None  # its output, after which the group is named

    @property
    def arguments(self) -> dict[str, str]:
        """For `TrainingArguments`. Its `project` is trackio's."""
        return {"run_name": self.name, "project": self.experiment.name} if self.experiment else {}

    @contextmanager
    def apart(self, trackers: Sequence[str]) -> Iterator[None]:
        """The other trackers read their group from the environment, where the user's own choice wins."""
        with ExitStack() as stack:
            if self.experiment and trackers:
                groups = dict.fromkeys(("WANDB_RUN_GROUP", "MLFLOW_EXPERIMENT_NAME"), self.experiment.name)
                logs = Path(os.environ.get("TENSORBOARD_LOGGING_DIR") or self.experiment / TENSORBOARD_FOLDER)
                unset = {name: value for name, value in groups.items() if name not in os.environ}
                stack.enter_context(patch_environment(**unset, TENSORBOARD_LOGGING_DIR=logs / self.name))
            if self.experiment and "wandb" in trackers:  # `Trainer` leaves its run open, and the next would join it
                import wandb

                stack.callback(wandb.finish)
            yield

    def log(self, trackers: Sequence[str], values: dict[str, Any], folder: Path, is_first_rank: bool) -> None:
        """A run without any training. All ranks call this."""
        from transformers import TrainerControl, TrainerState, TrainingArguments

        arguments = TrainingArguments(str(folder), use_cpu=Hardware.detect().on_cpu, **self.arguments)
        event = arguments, TrainerState(is_world_process_zero=is_first_rank), TrainerControl()
        with self.apart(trackers):
            for callback in checked_trackers(trackers):
                callback.on_train_begin(*event, model=None)
                callback.on_log(*event, model=None, logs={f"eval_{key}": value for key, value in values.items()})
                callback.on_train_end(*event, model=None)
