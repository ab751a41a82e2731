"""The processes that run one command together. They share a disk, and only the first holds locks on it."""

import atexit
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import PartialState

from diffattn.devices.hardware import Hardware
from diffattn.errors import DiffAttnError, OutputError

T = TypeVar("T")
# The GPUs' own group waits only so long, since a rank that hangs holds them all. A checkpoint is written within it.
STEP_TIMEOUT = timedelta(minutes=30)
_PATIENCE = timedelta(hours=24)  # while the first rank converts, tokenizes or merges
_DISK_SECONDS = 60  # a network disk may take this long to show another machine's file


@cache
def _patient_group(world: Any) -> Any:
    """It runs on the CPUs, and fails at once if a rank dies."""
    atexit.register(_close_patient_group, world)
    return torch.distributed.new_group(backend="gloo", timeout=_PATIENCE)


def _close_patient_group(world: Any) -> None:
    """Its threads end with it. One that frees the last message while Python shuts down would abort the process."""
    if world is torch.distributed.group.WORLD:  # or the user has destroyed all groups
        torch.distributed.destroy_process_group(_patient_group(world))
    _patient_group.cache_clear()


@dataclass(frozen=True)
class Ranks:
    """All ranks must make the same calls in the same order. `Ranks()` is a process that works alone."""

    count: int = 1
    index: int = 0

    @classmethod
    def join(cls) -> "Ranks":
        hardware = Hardware.detect()
        if hardware.ranks == 1:
            return cls()
        state = PartialState(cpu=hardware.on_cpu, timeout=STEP_TIMEOUT)
        return cls(state.num_processes, state.process_index)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank. All get the results or the first error, so none is left waiting."""
        if self.count == 1:
            return [work()]
        try:
            own: tuple[Any, Any] = work(), None
        except DiffAttnError as error:
            own = None, error
        outcomes: list[Any] = [None] * self.count
        torch.distributed.all_gather_object(outcomes, own, _patient_group(torch.distributed.group.WORLD))
        for _, failure in outcomes:
            if failure:
                raise failure
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` once. Every rank gets its result or its error."""
        results: list[Any] = self.each(work if self.index == 0 else lambda: None)
        return results[0]

    def require_shared(self, folder: Path) -> None:
        """Refuse to go on unless every rank sees what the first writes in `folder`."""
        if self.count == 1:
            return
        mark = self.first(lambda: tempfile.mkdtemp(dir=folder))
        deadline = time.monotonic() + _DISK_SECONDS
        while not (is_seen := os.path.isdir(mark)) and time.monotonic() < deadline:
            time.sleep(0.2)
        if blind := [index for index, sees in enumerate(self.each(lambda: is_seen)) if not sees]:
            raise OutputError(f"Rank {blind[0]} does not see {folder.parent}. Give an output on a disk that all share.")

    @contextmanager
    def first_enters(self, make: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
        """The first rank enters the context and leaves it. Every rank gets its value."""
        with ExitStack() as stack:
            yield self.first(lambda: stack.enter_context(make()))
            self.first(stack.close)
