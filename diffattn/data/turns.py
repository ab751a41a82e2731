"""Finds the assistant's turns in a rendered chat: each is the part of the text that changes when it is replaced.

This needs no `{% generation %}` marks, which stock templates lack. Nor does it assume that the start of a chat renders
as the start of the whole, which fails where a template rewrites earlier turns.
"""

import re
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, groupby, zip_longest
from typing import Any

Messages = list[dict[str, Any]]
Render = Callable[[Messages], str]

STAND_IN = "\U000f0000"  # private-use characters
_FENCE = "\U000f0001"
_FENCES = re.compile(f"{_FENCE}(\\d+){_FENCE}")
# Up to this many turns are replaced one at a time, which works with any template.
_FEW_TURNS = 8
MAX_RENDERINGS = 500


def answer_spans(render: Render, messages: Messages, turns: list[int], text: str) -> list[tuple[int, int]]:
    """Where each of `turns` stands in `text`, which is the rendering of `messages`.

    One rendering for each turn would cost the square of the chat's length. So a long chat gets a fence inside each of
    the other turns, and then one rendering shows a replaced turn between every two fences.
    """
    if len(turns) > _FEW_TURNS and _FENCE not in text:
        fenced = [_with_fence(turn, index) for index, turn in enumerate(messages)]
        with suppress(ValueError):  # A template may reject the fences.
            spans = _spans_between_fences(render, fenced, turns, text)
            if spans is not None:
                return spans
    refuse_too_many(len(turns))
    return spans_one_at_a_time(render, messages, turns, text)


def spans_one_at_a_time(render: Render, messages: Messages, turns: list[int], text: str) -> list[tuple[int, int]]:
    spans = [(0, 0)]
    for turn in turns:
        try:
            spans.append(_changed_part(text, render(_replaced(messages, {turn}))))
        except ValueError:  # A template may reject a tool's result that follows no call, so end the chat at this turn.
            so_far = render(messages[: turn + 1])
            start, end = _changed_part(so_far, render(_replaced(messages[: turn + 1], {turn})))
            found = start if text.startswith(so_far[:end]) else text.find(so_far[start:end], spans[-1][1])
            if found < 0:
                raise
            spans.append((found, found + end - start))
    return spans[1:]


def _with_fence(turn: dict[str, Any], index: int) -> dict[str, Any]:
    """Put a marker in the middle of a turn's content. Templates trim and test the two ends, so those must stay."""
    content = turn["content"]
    if turn["role"] not in ("user", "tool") or not content.strip():
        return turn
    middle = (len(content) - len(content.lstrip()) + len(content.rstrip())) // 2
    return turn | {"content": f"{content[:middle]}{_FENCE}{index}{_FENCE}{content[middle:]}"}


def _spans_between_fences(
    render: Render, fenced: Messages, turns: list[int], text: str
) -> list[tuple[int, int]] | None:
    """Find the turns, or return `None` if the template reorders them or reacts to the fences."""
    parts = _FENCES.split(render(fenced))
    pieces = parts[0::2]
    fences = list(map(int, parts[1::2]))
    if "".join(pieces) != text or fences != sorted(set(fences)):
        return None
    starts = list(accumulate(map(len, pieces), initial=0))
    piece_of = {turn: bisect(fences, turn) for turn in turns}
    spans = {}
    groups = [list(group) for _, group in groupby(turns, piece_of.__getitem__)]
    refuse_too_many(max(map(len, groups)))
    for nth_of_each_group in zip_longest(*groups):
        chosen = {turn for turn in nth_of_each_group if turn is not None}
        others = _FENCES.split(render(_replaced(fenced, chosen)))
        if others[1::2] != parts[1::2]:
            return None
        for turn in chosen:
            piece = piece_of[turn]
            start, end = _changed_part(pieces[piece], others[2 * piece])
            spans[turn] = (starts[piece] + start, starts[piece] + end)
    return [spans[turn] for turn in turns]


def refuse_too_many(renderings: int) -> None:
    if renderings > MAX_RENDERINGS:
        raise ValueError(
            f"the limit is {MAX_RENDERINGS} assistant turns in a row, or in a whole chat if the chat template rewrites "
            "the other turns. Split the chat."
        )


def _replaced(messages: Messages, turns: set[int]) -> Messages:
    return [{"role": "assistant", "content": STAND_IN} if i in turns else turn for i, turn in enumerate(messages)]


def _changed_part(text: str, other: str) -> tuple[int, int]:
    start = _common_length(text, other)
    return start, len(text) - _common_length(text[start:][::-1], other[start:][::-1])


def _common_length(text: str, other: str) -> int:
    """How many characters both begin with. Halving lets Python compare them in bulk."""
    return bisect(range(1, min(len(text), len(other)) + 1), False, key=lambda length: text[:length] != other[:length])
