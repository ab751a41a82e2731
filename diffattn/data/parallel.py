"""Runs a function over a stream of items on several cores, with the multi-process `map` of `datasets`.

The stream is taken in waves of a few megabytes for each worker, so it may be of any length, or endless.
"""

import ctypes
import gc
import math
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain
from typing import Any, TypeVar

from diffattn.errors import DataError

T = TypeVar("T")
U = TypeVar("U")

MOST_WORKERS = 16  # by default, since the one process that reads the rows cannot keep more busy
_BATCH_CHARS = 1 << 17
_FEWEST_BATCHES = 8  # for each worker. Fewer are done sooner than a process is started.
_MOST_BATCHES = 96
_SIGNAL_AT_PARENTS_DEATH = 1

_wave: list[Any] = []  # the function and its batches, which the workers inherit by forking


def worker_count(wanted: int | None = None) -> int:
    """Only Linux forks safely. Any other way to start a process would run the user's script again."""
    if sys.platform != "linux" or not find_spec("datasets"):
        return 1
    return wanted or min(len(os.sched_getaffinity(0)), MOST_WORKERS)


@contextmanager
def sparing_old_objects() -> Iterator[None]:
    """Collecting garbage would walk through all of torch again and again, which costs as much as reading the rows."""
    if gc.get_freeze_count():  # the program sees to this itself
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def in_order(
    work: Callable[[list[T]], list[U]],
    items: Iterable[T],
    chars: Callable[[T], int],
    workers: int,
    most_chars: Callable[[], float] = lambda: math.inf,
) -> Iterator[tuple[T, U]]:
    """Each item with its result. `work` takes a batch. A `DataError` of the items comes after those before it.

    `most_chars` tells how far it pays to read ahead.
    """
    remaining = iter(items)
    size = _BATCH_CHARS * (workers * _MOST_BATCHES if workers > 1 else 1)
    while True:
        batches, error = _take(remaining, chars, min(size, most_chars()))
        count = min(workers, len(batches) // _FEWEST_BATCHES)
        results = _in_processes(work, batches, count) if count > 1 else map(work, batches)
        yield from zip(chain.from_iterable(batches), chain.from_iterable(results), strict=True)
        if error:
            raise error
        if not batches:
            return
        del batches, results


def _take(items: Iterator[T], chars: Callable[[T], int], size: float) -> tuple[list[list[T]], DataError | None]:
    batches: list[list[T]] = []
    total = 0
    try:
        for item in items:
            if total >= len(batches) * _BATCH_CHARS:
                batches += [[] for _ in range(total // _BATCH_CHARS + 1 - len(batches))]  # a long item counts as many
            batches[-1].append(item)
            total += chars(item)
            if total >= size:
                break
    except DataError as error:
        return batches, error
    return batches, None


def _in_processes(work: Callable[[list[T]], list[U]], batches: list[list[T]], count: int) -> Iterator[list[U]]:
    import datasets

    had_bars = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    _wave[:] = work, batches
    try:
        numbers = datasets.Dataset.from_dict({"number": range(len(batches))})
        done = numbers.map(_do_batch, input_columns="number", num_proc=count, new_fingerprint="wave")
    except Exception as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # `datasets` gives up on its workers with a timeout
            raise error.__context__ from None
        if "abruptly died" not in str(error):
            raise
        raise DataError("A process that tokenizes was killed. If memory is short, add --set data_workers=1.") from error
    finally:
        _wave.clear()
        if had_bars:
            datasets.enable_progress_bars()
    return (pickle.loads(row["results"]) for row in done)


def _do_batch(number: int) -> dict[str, bytes]:
    work, batches = _wave
    return {"results": pickle.dumps(work(batches[number]))}


def _start_worker() -> None:
    """A worker that outlived a killed command would hold the lock on its output. Ctrl-C is for the parent alone."""
    if _wave:
        ctypes.CDLL(None).prctl(_SIGNAL_AT_PARENTS_DEATH, signal.SIGKILL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        gc.freeze()  # or collecting would copy every page of the parent's objects


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_start_worker)
