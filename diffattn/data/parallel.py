"""Runs a function over a stream of items on several cores, with the workers of PyTorch's `DataLoader`.

They work while this process reads on, so the stream may be of any length, or endless. The `map` of `datasets` would
need it in pieces, and leave the cores idle between those.
"""

import ctypes
import gc
import math
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from accelerate.utils import patch_environment
from torch.utils.data import DataLoader, Dataset

from diffattn.errors import DataError

T = TypeVar("T")
U = TypeVar("U")

MOST_WORKERS = 16  # by default, since the one process that reads the rows cannot keep more busy
_BATCH_CHARS = 1 << 18
_FEWEST_BATCHES = 2  # for each worker. Fewer are done sooner than a process is started.
_BATCHES_AHEAD = 4
_OBJECTS_OF_A_BATCH = 20_000  # They are freed together, so looking for garbage among fewer finds none.
_SIGNAL_AT_PARENTS_DEATH = 1


def worker_count(wanted: int | None = None) -> int:
    """Only Linux forks safely. Any other way to start a process would run the user's script again."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:  # a daemon may start no process
        return 1
    return wanted or min(len(os.sched_getaffinity(0)), MOST_WORKERS)


@contextmanager
def using_workers() -> Iterator[None]:
    """Goes around all the code that uses `in_order`, since a worker's death is raised wherever this process then is."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_OF_A_BATCH)
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker"):
            raise
        raise DataError("A process that tokenizes was killed. If memory is short, add --set data_workers=1.") from error
    finally:
        gc.set_threshold(*thresholds)


def in_order(
    work: Callable[[list[T]], list[U]],
    items: Iterable[T],
    chars: Callable[[T], int],
    workers: int,
    most_chars: Callable[[], float] = lambda: math.inf,
) -> Iterator[tuple[T, U]]:
    """Each item with its result. `work` takes a batch. A `DataError` of the items comes after those before it.

    `most_chars` tells how many more are surely needed. No item after those is read ahead.
    """
    faults: list[DataError] = []
    remaining = _until_fault(items, faults)
    for first in remaining:
        batches = _batches(chain([first], remaining), chars, most_chars())
        start = list(islice(batches, workers * _FEWEST_BATCHES))
        count, batches = len(start) // _FEWEST_BATCHES, chain(start, batches)
        done = _in_processes(work, batches, count) if count > 1 else ((batch, work(batch)) for batch in batches)
        for batch, results in done:
            yield from zip(batch, results, strict=True)
    if faults:
        raise faults[0]


def _until_fault(items: Iterable[T], faults: list[DataError]) -> Iterator[T]:
    try:
        yield from items
    except DataError as error:
        faults.append(error)


def _batches(items: Iterator[T], chars: Callable[[T], int], most_chars: float) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        size += chars(item)
        if size >= most_chars:
            break
        if size >= _BATCH_CHARS:
            yield batch
            batch, size, most_chars = [], 0, most_chars - size
    if batch:
        yield batch


class _Themselves(Dataset):
    """A loader sends its workers indices. Here the items stand in for those."""

    def __getitem__(self, item: Any) -> Any:
        return item


def _in_processes(
    work: Callable[[list[T]], list[U]], batches: Iterator[list[T]], count: int
) -> Iterator[tuple[list[T], list[U]]]:
    """A batch goes to whichever worker has room. Taking turns would hold all to the pace of the slowest core."""
    sent: deque[tuple[int, list[T]]] = deque()

    def sending() -> Iterator[tuple[int, list[T]]]:
        for numbered in enumerate(batches):
            sent.append(numbered)
            yield numbered

    loader = DataLoader(
        _Themselves(),
        sampler=sending(),
        batch_size=None,
        in_order=False,
        collate_fn=partial(_attempt, work),
        num_workers=count,
        prefetch_factor=_BATCHES_AHEAD,
        multiprocessing_context="fork",
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    with patch_environment(TOKENIZERS_PARALLELISM="false"):
        done = iter(loader)
    ready: dict[int, list[U] | DataError] = {}
    for finished in done:
        ready |= finished
        while sent and sent[0][0] in ready:
            number, batch = sent.popleft()
            results = ready.pop(number)
            if isinstance(results, DataError):
                raise results
            yield batch, results


def _attempt(work: Callable[[list[T]], list[U]], numbered: tuple[int, list[T]]) -> dict[int, list[U] | DataError]:
    """The loader would put a traceback into the error's message."""
    number, batch = numbered
    try:
        return {number: work(batch)}
    except DataError as error:
        return {number: error}


def _start_worker(number: int) -> None:
    """A worker that outlived a killed command would hold the lock on its output."""
    ctypes.CDLL(None).prctl(_SIGNAL_AT_PARENTS_DEATH, signal.SIGKILL)
    gc.freeze()  # or collecting would copy every page of the parent's objects
