"""The processes that run one command together. They share a disk, and only the first holds locks on it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState

from diffattn.devices.hardware import Hardware
from diffattn.errors import DiffAttnError

T = TypeVar("T")
# The other ranks wait this long while the first converts, tokenizes or merges.
PATIENCE = timedelta(hours=24)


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
        state = PartialState(cpu=hardware.on_cpu, timeout=PATIENCE)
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
        torch.distributed.all_gather_object(outcomes, own)
        for _, failure in outcomes:
            if failure:
                raise failure
        return [result for result, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` once. Every rank gets its result or its error."""
        results: list[Any] = self.each(work if self.index == 0 else lambda: None)
        return results[0]

    @contextmanager
    def first_enters(self, make: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
        """The first rank enters the context and leaves it. Every rank gets its value."""
        with ExitStack() as stack:
            yield self.first(lambda: stack.enter_context(make()))
            self.first(stack.close)
