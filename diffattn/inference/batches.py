"""Puts sequences of like length together, as many as the free memory holds."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import psutil
import torch
from torch import Tensor

from diffattn.core.compat import attention_backend
from diffattn.devices.packed_attention import PACKED
from diffattn.modeling_diff.diff_config import DiffConfig
from diffattn.modeling_diff.diff_families import family_of
from diffattn.weights.loading import is_out_of_memory

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Shape(NamedTuple):
    """Of one row, in tokens."""

    run: int  # in one pass
    cached: int = 0
    logits: int = 1


@dataclass(frozen=True)
class Limits:
    """Beyond these, a larger batch is no quicker."""

    rows: int
    tokens: int  # in one pass
    free_padding: int  # tokens that cost less than one more pass would


ON_CPU = Limits(rows=64, tokens=1024, free_padding=32)
ON_GPU = Limits(rows=256, tokens=32_768, free_padding=1024)
USABLE = 0.6  # of the free memory
_MOST_PADDING = 0.1
_MOST_ON_CPU = 3_000_000_000  # bytes. The system kills a process that takes too many, so there is no second try.


def bytes_for(shape: Shape, config: Any, itemsize: int, keeps_scores: bool = False) -> float:
    """A generous guess at what one row needs beside the weights."""
    text = config.get_text_config()

    def largest(name: str, default: int) -> int:
        value = vars(text).get(text.attribute_map.get(name, name)) or default  # `getattr` refuses what varies by layer
        return max(value) if isinstance(value, list | tuple) else value

    width, heads = largest("hidden_size", 1024), largest("num_attention_heads", 1)
    size, groups = largest("head_dim", width // heads), largest("num_key_value_heads", heads)
    maps = 2 if isinstance(config, DiffConfig) else 1
    activations = 3 * largest("intermediate_size", 4 * width) + 8 * width + 6 * maps * heads * size
    cache = (1 + maps) * groups * size * largest("num_hidden_layers", 1)
    scores = 3 * maps * heads * max(shape.run, shape.cached) if keeps_scores else shape.cached
    logits = 2 * shape.logits * largest("vocab_size", 1)
    return itemsize * (shape.run * (activations + scores) + 2 * shape.cached * cache + logits)


def free_bytes(model: Any) -> float:
    """On the fullest device that holds a part of the model."""
    cards = {parameter.device for parameter in model.parameters() if parameter.device.type not in ("cpu", "meta")}
    if not cards:
        return min(psutil.virtual_memory().available / 2, _MOST_ON_CPU)
    if all(card.type == "mps" for card in cards):
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    module = torch.get_device_module(next(iter(cards)))
    return min(module.mem_get_info(c)[0] + module.memory_reserved(c) - module.memory_allocated(c) for c in cards)


class Batches:
    def __init__(self, model: Any, most_rows: int | None = None) -> None:
        self.model = model
        self.limits = ON_CPU if model.device.type == "cpu" else ON_GPU
        self._most_rows = most_rows or self.limits.rows

    @cached_property
    def _budget(self) -> float:
        return USABLE * free_bytes(self.model)

    @cached_property
    def context(self) -> int:
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize

    @cached_property
    def longest_together(self) -> int:
        """LongRoPE rescales all the positions of a pass by the last one. So a row that reaches that far runs alone."""
        text = self.model.config.get_text_config()
        rope = getattr(text, "rope_parameters", None) or {}
        for own in (rope, *(part for part in rope.values() if isinstance(part, dict))):
            if own.get("rope_type") == "longrope" or "long_mscale" in own:
                return own.get("original_max_position_embeddings") or text.original_max_position_embeddings
        return sys.maxsize

    @cached_property
    def can_merge(self) -> bool:
        """Whether its cache is only keys and values, whose places the model takes from `position_ids` and the mask."""
        is_chunked = getattr(self.model.config.get_text_config(), "attention_chunk_size", None)
        return family_of(self.model.config).packs and not is_chunked

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.model.device)

    def padded(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """At the end, where no mask is needed."""
        width = max(map(len, rows))
        return self.tensor([[*row, *[0] * (width - len(row))] for row in rows])

    def each(self, shapes: dict[int, Shape], work: Callable[[list[int]], T]) -> Iterator[tuple[list[int], T]]:
        """Hand `work` the keys of each batch. The longest come first, so a lack of memory shows at once."""
        left = sorted(shapes, key=shapes.__getitem__, reverse=True)
        while left:
            count, needed = self._fitting([shapes[key] for key in left[: self._most_rows]])
            try:
                result = work(left[:count])
            except RuntimeError as error:
                if count == 1 or not is_out_of_memory(error):
                    raise
                logger.info("Out of memory with %d sequences at once. Going on with fewer.", count)
                self._budget = needed / 2
                continue
            yield left[:count], result
            del left[:count]

    def _fitting(self, shapes: list[Shape]) -> tuple[int, float]:
        """How many of the first make a batch, and its bytes."""
        keeps_scores = attention_backend(self.model) not in ("sdpa", PACKED) or self.model.device.type == "mps"
        itemsize = self.model.dtype.itemsize
        largest, real, needed = shapes[0], 0, 0.0
        for count, shape in enumerate(shapes, 1):
            largest, real = Shape(*map(max, largest, shape)), real + shape.run
            tokens = count * largest.run
            more = count * bytes_for(largest, self.model.config, itemsize, keeps_scores)
            is_loose = tokens > (1 + _MOST_PADDING) * real + self.limits.free_padding
            is_loose |= largest.cached > 3 * shape.cached + 512
            is_large = more > self._budget or tokens > self.limits.tokens or max(largest) > self.longest_together
            if count > 1 and (is_loose or is_large):
                return count - 1, needed
            needed = more
        return len(shapes), needed
