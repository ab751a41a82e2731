"""How likely a model finds given continuations of prompts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from diffattn.inference.batches import Batches, Shape
from diffattn.inference.prompts import Prompts, shared_length

_LOGITS_AT_ONCE = 512  # tokens, whose logits are copied to fp32
_LOGITS_ON_A_CPU = 32  # more would leave its cache, and take many times as long
_LEAST_SAVING = 0.15  # of the tokens, for which it pays to go through a cache


class Continued(NamedTuple):
    prompt: Sequence[int]
    options: Sequence[Sequence[int]]


Scores = list[list[float]]  # for each token of an option its loss, and then whether each is the likeliest


def likelihoods(batches: Batches, asked: Mapping[int, Continued]) -> Iterator[dict[int, list[Scores]]]:
    """By batch, the scores of each option of some of the rows."""
    cached = {key: row for key, row in asked.items() if _may_be_cached(batches, row)}
    if not (cached and _saves_tokens(list(cached.values()))):
        cached = {}
    longest = {key: max(map(len, row.options)) for key, row in cached.items()}
    shapes = {key: Shape(longest[key], len(row.prompt) + longest[key], longest[key]) for key, row in cached.items()}
    for keys, found in batches.each(shapes, lambda keys: _from_cache(batches, [asked[key] for key in keys])):
        yield dict(zip(keys, found, strict=True))
    yield from _each_whole(batches, {key: row for key, row in asked.items() if key not in cached})


def _may_be_cached(batches: Batches, row: Continued) -> bool:
    size = len(row.prompt) + max(map(len, row.options))
    return len(row.prompt) > 1 and batches.can_merge and size <= batches.longest_together


def _saves_tokens(rows: list[Continued]) -> bool:
    saved = (len(rows) - 1) * shared_length([row.prompt for row in rows])
    saved += sum((len(row.options) - 1) * len(row.prompt) for row in rows)
    return saved >= _LEAST_SAVING * sum(len(row.prompt) + len(option) for row in rows for option in row.options)


def _from_cache(batches: Batches, rows: list[Continued]) -> list[list[Scores]]:
    """One pass takes the first option of every row, the next pass the second, and so on."""
    prompts = Prompts(batches, [row.prompt for row in rows], max(len(own) for row in rows for own in row.options))
    by_number, before = [], None
    for number in range(max(len(row.options) for row in rows)):
        options = [row.options[number] if number < len(row.options) else [] for row in rows]
        inputs = [[row.prompt[-1], *option][:-1] for row, option in zip(rows, options, strict=True)]
        if inputs != before:  # Options of one token all have the same.
            logits, before = prompts.go_on(inputs), inputs
        by_number.append(_scores(logits, [0] * len(rows), options))
    return [list(own[: len(row.options)]) for row, own in zip(rows, zip(*by_number, strict=True), strict=True)]


def _each_whole(batches: Batches, asked: Mapping[int, Continued]) -> Iterator[dict[int, list[Scores]]]:
    pairs = [(key, number) for key, row in asked.items() for number in range(len(row.options))]
    sequences = [(asked[key].prompt, asked[key].options[number]) for key, number in pairs]
    sizes = [len(prompt) + len(option) for prompt, option in sequences]

    def work(batch: list[int]) -> list[Scores]:
        prompts, options = zip(*(sequences[n] for n in batch), strict=True)
        ids = batches.padded([[*prompt, *option] for prompt, option in zip(prompts, options, strict=True)])
        kept = ids.shape[1] - min(map(len, prompts)) + 1
        logits = batches.model(ids, use_cache=False, logits_to_keep=kept).logits[:, -kept:]
        return _scores(logits, [len(prompt) - min(map(len, prompts)) for prompt in prompts], options)

    done: dict[int, dict[int, Scores]] = {key: {} for key in asked}
    for batch, found in batches.each({n: Shape(size, 0, size) for n, size in enumerate(sizes)}, work):
        for n, scores in zip(batch, found, strict=True):
            done[pairs[n][0]][pairs[n][1]] = scores
        whole = {key for key, _ in map(pairs.__getitem__, batch) if len(done[key]) == len(asked[key].options)}
        yield {key: [scores for _, scores in sorted(done.pop(key).items())] for key in whole}


def _scores(logits: Tensor, starts: Sequence[int], options: Sequence[Sequence[int]]) -> list[Scores]:
    """`starts` says where each row's logits predict the first token of its option."""
    places = [(row, starts[row] + at, token) for row, option in enumerate(options) for at, token in enumerate(option)]
    parts = []
    for part in torch.tensor(places, device=logits.device).split(
        _LOGITS_ON_A_CPU if logits.is_cpu else _LOGITS_AT_ONCE
    ):
        rows, at, targets = part.T
        predicted = logits[rows, at].float()
        parts.append(
            torch.stack([cross_entropy(predicted, targets, reduction="none"), predicted.argmax(-1) == targets])
        )
    return [own.tolist() for own in torch.cat(parts, 1).cpu().split(list(map(len, options)), 1)]
