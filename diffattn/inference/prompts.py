"""Reads prompts into one cache, from which they all go on together.

What they all begin with is read once. The rest is read in groups of like length, so that little padding is computed.
Only in the cache are the rows padded to one length, on the left.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from diffattn.core.compat import CACHE_ARGUMENT
from diffattn.inference.batches import Batches, Shape

_LEAST_SHARED = 0.1  # of the tokens. A cache needs a mask, which rules out the quickest kernels.


def common_start(rows: Sequence[Sequence[int]]) -> list[int]:
    ends = zip(min(map(tuple, rows)), max(map(tuple, rows)), strict=False)
    return [first for first, _ in takewhile(lambda pair: pair[0] == pair[1], ends)]


def shared_length(prompts: Sequence[Sequence[int]]) -> int:
    """Each prompt keeps two tokens of its own: one to be read in its group, and its last."""
    length = min(len(common_start(prompts)), min(map(len, prompts)) - 2)
    return length if (len(prompts) - 1) * length >= _LEAST_SHARED * sum(map(len, prompts)) else 0


class _Layer(DynamicLayer):
    """Its keys and values are the start of larger tensors, so that a new token copies nothing."""

    def __init__(self, room: Sequence[Tensor], length: int) -> None:
        super().__init__()
        self.room, self.device, self.is_initialized = room, room[0].device, True
        self.end_at(length)

    def end_at(self, length: int) -> None:
        self.keys, self.values = (part[:, :, :length] for part in self.room)

    def update(self, keys: Tensor, values: Tensor, *unused: Any, **options: Any) -> Any:
        start = self.get_seq_length()
        self.end_at(start + keys.shape[2])
        for part, new in zip(self.room, (keys, values), strict=True):
            part[:, :, start : start + new.shape[2]] = new
        return self.keys, self.values


class Prompts:
    """The cache holds all but the last token of each, and has `room` for as many more."""

    def __init__(self, batches: Batches, prompts: Sequence[Sequence[int]], room: int) -> None:
        self.batches = batches
        self.lengths = [len(prompt) - 1 for prompt in prompts]  # of what the cache holds
        self.width = max(self.lengths)
        self._room = room
        self._layers: list[_Layer] = []
        shared = shared_length(prompts)
        start = self._read([prompts[0][:shared]], []) if shared else []

        def read(rows: list[int]) -> None:
            self._place(rows, self._read([prompts[row][shared:-1] for row in rows], start))

        shapes = {row: Shape(length - shared, length) for row, length in enumerate(self.lengths)}
        list(batches.each(shapes, read))
        self._mask = torch.arange(self.width + room, device=batches.model.device) >= self._padding

    @property
    def _padding(self) -> Tensor:
        return self.batches.tensor([[self.width - length] for length in self.lengths])

    def _read(self, rows: Sequence[Sequence[int]], start: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        cache: Any = DynamicCache()  # Without a config, layers that slide keep all their tokens too.
        for number, (keys, values) in enumerate(start):
            cache.update(keys.expand(len(rows), -1, -1, -1), values.expand(len(rows), -1, -1, -1), number)
        self.batches.model(self.batches.padded(rows), use_cache=True, logits_to_keep=1, **{CACHE_ARGUMENT: cache})
        return [(layer.keys, layer.values) for layer in cache.layers]

    def _place(self, rows: list[int], layers: list[tuple[Tensor, Tensor]]) -> None:
        if not self._layers:
            size = len(self.lengths), self.width + self._room
            rooms = ([part.new_zeros(size[0], part.shape[1], size[1], part.shape[3]) for part in own] for own in layers)
            self._layers = [_Layer(room, self.width) for room in rooms]
        lengths = torch.tensor([self.lengths[row] for row in rows])
        in_group, at = (torch.arange(int(lengths.max())) < lengths[:, None]).nonzero().T
        places = torch.stack([in_group, at, torch.tensor(rows)[in_group], at + self.width - lengths[in_group]])
        on_device = {device: places.to(device) for device in {layer.device for layer in self._layers}}
        for layer, parts in zip(self._layers, layers, strict=True):
            in_group, at, row, to = on_device[layer.device]
            for room, part in zip(layer.room, parts, strict=True):
                room[row, :, to] = part[in_group, :, at]

    def go_on(self, tokens: Sequence[Sequence[int]], after: int = 0) -> Tensor:
        """The logits of these tokens, which follow the first `after` of those that were given before.

        A row may have none. Padding takes the position 0, since its own might lie beyond the model's context.
        """
        ids, start = self.batches.padded([row or [0] for row in tokens]), self.width + after
        positions = [range(own + after, own + after + len(row)) for own, row in zip(self.lengths, tokens, strict=True)]
        cache: Any = DynamicCache()
        cache.layers = self._layers
        for layer in self._layers:
            layer.end_at(start)
        return self.batches.model(
            ids,
            attention_mask=self._mask[:, : start + ids.shape[1]],
            position_ids=self.batches.padded([row or [0] for row in positions]),
            use_cache=True,
            **{CACHE_ARGUMENT: cache},
        ).logits

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and the padding that only they needed."""
        self.lengths = [self.lengths[row] for row in rows]
        cut, self.width = self.width - max(self.lengths), max(self.lengths)
        on_device = {device: torch.tensor(rows, device=device) for device in {own.device for own in self._layers}}
        for layer in self._layers:
            layer.room = [part[:, :, cut:].index_select(0, on_device[layer.device]) for part in layer.room]
        self._mask = self._mask[rows, cut:]
