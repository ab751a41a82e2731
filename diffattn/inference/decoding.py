"""Greedy replies to many prompts at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from diffattn.inference.batches import Batches, Shape
from diffattn.inference.prompts import Prompts

_MOST_IDLE = 0.25  # of the rows of a batch. Dropping them copies the cache.


class Prompted(NamedTuple):
    prompt: Sequence[int]
    room: int
    is_complete: Callable[[list[int]], bool]  # asked after each token

    def takes(self, written: list[int], token: int) -> bool:
        """Add the token, and say whether the reply goes on."""
        written.append(token)
        return len(written) < self.room and not self.is_complete(written)


def replies(batches: Batches, asked: Mapping[int, Prompted]) -> Iterator[dict[int, list[int]]]:
    """By batch, the tokens that some of the rows get."""
    groups: dict[int | None, dict[int, Shape]] = {}
    for key, (prompt, room, _) in asked.items():
        if len(prompt) > 1 and batches.can_merge and len(prompt) + room <= batches.longest_together:
            groups.setdefault(None, {})[key] = Shape(1, len(prompt) + room)
        else:  # `generate` gives all its rows the same room
            groups.setdefault(room, {})[key] = Shape(len(prompt), len(prompt) + room)

    def work(decode: Callable[..., list[list[int]]], keys: list[int]) -> list[list[int]]:
        return decode(batches, [asked[key] for key in keys])

    for common_room, shapes in groups.items():
        for keys, found in batches.each(shapes, partial(work, _generated if common_room else _from_cache)):
            yield dict(zip(keys, found, strict=True))


def _from_cache(batches: Batches, rows: list[Prompted]) -> list[list[int]]:
    prompts = Prompts(batches, [row.prompt for row in rows], max(row.room for row in rows))
    written: list[list[int]] = [[] for _ in rows]
    in_cache = list(range(len(rows)))
    inputs = {number: [row.prompt[-1]] for number, row in enumerate(rows)}  # of those that go on
    step = 0
    while inputs:
        if len(inputs) <= (1 - _MOST_IDLE) * len(in_cache):
            prompts.keep([place for place, number in enumerate(in_cache) if number in inputs])
            in_cache = list(inputs)
        tokens = prompts.go_on([inputs.get(number, []) for number in in_cache], step)[:, -1].argmax(-1).tolist()
        chosen = ((number, token) for number, token in zip(in_cache, tokens, strict=True) if number in inputs)
        inputs = {number: [token] for number, token in chosen if rows[number].takes(written[number], token)}
        step += 1
    return written


def _generated(batches: Batches, rows: list[Prompted]) -> list[list[int]]:
    """For any model. Rows that are complete stay in the batch until the last one is."""
    width = max(len(row.prompt) for row in rows)
    ids = batches.tensor([[0] * (width - len(row.prompt)) + list(row.prompt) for row in rows])
    mask = batches.tensor([[0] * (width - len(row.prompt)) + [1] * len(row.prompt) for row in rows])
    written: list[list[int]] = [[] for _ in rows]
    goes_on = [True] * len(rows)

    def are_complete(so_far: torch.Tensor, scores: Any, **unused: Any) -> torch.Tensor:
        for number, token in enumerate(so_far[:, -1].tolist()):
            goes_on[number] = goes_on[number] and rows[number].takes(written[number], token)
        return ~torch.tensor(goes_on, device=so_far.device)

    batches.model.generate(ids, attention_mask=mask, max_new_tokens=rows[0].room, stopping_criteria=[are_complete])
    return written
