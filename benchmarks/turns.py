"""Times processes that take turns on the whole machine, so that a drift in its speed falls on all alike.

On a shared machine, the same work can take twice as long from one minute to the next. It needs Linux.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

Span = tuple[float, float]  # two readings of `perf_counter`, which all processes share
_CORE_SECONDS = 2.0  # in a turn, so that jobs with equal work end together


@dataclass
class Job:
    work: Callable[[], Any]
    cores: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    result: Any = None
    turns: list[Span] = field(default_factory=list)

    def seconds(self, *spans: Span) -> float:
        """How long it was allowed to run within the spans."""
        return sum(max(min(end, stop) - max(begin, start), 0) for begin, end in spans for start, stop in self.turns)


def run_in_turns(*jobs: Job) -> None:
    """Each runs in a new process. While it has its turn, the others and their children are stopped."""
    with ExitStack() as stack:
        waiting = []
        for job in jobs:
            process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            group = stack.enter_context(_killed_on_error(process.submit(_own_group).result()))
            os.killpg(group, signal.SIGSTOP)
            waiting.append((job, group, process.submit(job.work)))
        while waiting:
            job, group, future = waiting.pop(0)
            _move(group, job.cores, len(job.turns))
            start = perf_counter()
            os.killpg(group, signal.SIGCONT)
            if wait([future], _CORE_SECONDS / job.cores).done:
                job.result = future.result()
            else:
                os.killpg(group, signal.SIGSTOP)
                waiting.append((job, group, future))
            job.turns.append((start, perf_counter()))


def _own_group() -> int:
    os.setpgrp()
    return os.getpid()


@contextmanager
def _killed_on_error(group: int) -> Iterator[int]:
    try:
        yield group
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
        raise


def _move(process: int, cores: int, turn: int) -> None:
    """Cores differ in speed too, so a job with fewer than all gets others in each turn."""
    every = sorted(os.sched_getaffinity(0))
    for thread in Path(f"/proc/{process}/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), [every[(turn + step) % len(every)] for step in range(cores)])
