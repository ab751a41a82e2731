"""Callbacks that watch a run: progress and logs, and the signals that stop it."""

import json
import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import TrainerCallback

from diffattn.core.activity import Activity, duration
from diffattn.weights.training_log import lambda_by_layer

logger = logging.getLogger(__name__)

_TIMED_STEPS = 4


class Progress(TrainerCallback):
    """A bar on a terminal, a line for each log entry, and the JSONL log."""

    def __init__(self, log: Path, later_updates: float, activity: Activity) -> None:
        self.log = log
        self.later_updates = later_updates
        self._ends: list[float] = []  # of the first few steps
        self.activity = activity

    def on_train_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        if state.is_world_process_zero:
            # From the checkpoint's history, which drops whatever a killed run logged after it.
            self.log.write_text("".join(json.dumps(entry) + "\n" for entry in state.log_history), encoding="utf-8")
        self.activity.skip(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        if state.global_step == state.max_steps:
            control.should_log = control.should_save = True
            control.should_evaluate = args.eval_strategy != "no"
        self.activity.advance()
        if len(self._ends) < _TIMED_STEPS:
            self._ends.append(time.perf_counter())
            if len(self._ends) == _TIMED_STEPS:
                self._say_time_left(state.max_steps - state.global_step)

    def _say_time_left(self, steps: int) -> None:
        seconds = (steps + self.later_updates) * (self._ends[-1] - self._ends[0]) / (_TIMED_STEPS - 1)
        if seconds >= 90:
            with tqdm.external_write_mode():
                logger.info("At this pace, the whole command takes %s more.", duration(seconds))

    def on_log(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        entry = state.log_history[-1]
        if not state.is_world_process_zero or "train_runtime" in entry:
            return
        with self.log.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(entry) + "\n")
        if "eval_loss" in entry:
            text = f"held-out loss {entry['eval_loss']:.4f}"
        else:
            text = f"loss {entry['loss']:.4f}  {entry['tokens_per_second']:,.0f} tokens/s"
        if lambdas := lambda_by_layer(entry).values():
            text += f"  λ {min(lambdas):.2f} to {max(lambdas):.2f}"
        with tqdm.external_write_mode():
            logger.info("step %d/%d  %s", state.global_step, state.max_steps, text)


class SaveOnSignal(TrainerCallback):
    """Ctrl-C or SIGTERM on any rank ends the run after the current step, with a checkpoint."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator = accelerator
        self.received = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        def handle(number: int, frame: Any) -> None:
            if self.received and number == signal.SIGINT and self.accelerator.num_processes == 1:
                raise KeyboardInterrupt  # a launcher forwards signals, so only here does a second one mean "now"
            self.received = True

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        received = torch.tensor(float(self.received), device=self.accelerator.device)
        if self.accelerator.reduce(received, "sum") > 0:
            control.should_save = control.should_training_stop = True
