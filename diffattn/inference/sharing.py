"""Divides the examples among the ranks, and keeps each finished batch until the whole task is stored."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from diffattn.core.activity import doing
from diffattn.devices.packed_attention import without_cudnn
from diffattn.devices.ranks import Ranks
from diffattn.errors import OutOfMemory
from diffattn.weights.loading import is_out_of_memory

T = TypeVar("T")
Work = Callable[[dict[int, T]], Iterable[dict[int, Any]]]  # from numbered examples to their results, batch by batch


@dataclass
class Sharing:
    """For one model and one task, which makes the same calls at every start and on every rank."""

    ranks: Ranks = field(default_factory=Ranks)
    journal: Path | None = None  # a folder
    _calls: int = 0

    def each(self, work: Callable[[], T]) -> list[T]:
        def guarded() -> T:
            try:
                with torch.no_grad(), without_cudnn():
                    return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise OutOfMemory(
                    "Out of memory while scoring, even with one sequence at a time. Lower --lengths, or give "
                    "`diffattn evaluate` the models with --load-in-4bit."
                ) from None

        return self.ranks.each(guarded)

    def map(self, examples: Sequence[T], work: Work[T]) -> list[Any]:
        """Every rank gets all the results, which must be fit for JSON."""
        self._calls += 1
        found = self.ranks.first(self._kept)
        left = [number for number in range(len(examples)) if number not in found]
        own = {number: examples[number] for number in left[self.ranks.index :: self.ranks.count]}

        def own_part() -> dict[int, Any]:
            results: dict[int, Any] = {}
            with doing("running the examples", len(own), " examples") as activity:
                for batch in work(own) if own else ():
                    self._keep(batch)
                    results |= batch
                    activity.advance(len(batch))
            return results

        for part in self.each(own_part):
            found |= part
        return [found[number] for number in range(len(examples))]

    def _keep(self, batch: dict[int, Any]) -> None:
        if self.journal:
            self.journal.mkdir(parents=True, exist_ok=True)
            with (self.journal / f"{self._calls}-{self.ranks.index}.jsonl").open("a", encoding="utf-8") as lines:
                lines.write("\n" + json.dumps(list(batch.items())))

    def _kept(self) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for path in self.journal.glob(f"{self._calls}-*.jsonl") if self.journal else ():
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # A kill may have cut it short.
                    found |= dict(json.loads(line))
        return found


def on_ranks_that_fit(ranks: Ranks, fits_one_device: bool, work: Callable[[Ranks], T]) -> T:
    """Each rank holds a whole model if it can. Otherwise the first works alone, with the model on all of its GPUs."""
    return work(ranks) if fits_one_device else ranks.first(lambda: work(Ranks()))
