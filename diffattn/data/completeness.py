"""Checks that the chat template wrote all of a chat. Templates skip what they do not know, without a word."""

import json
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any

from diffattn.data.account import Account
from diffattn.data.records import Chat, split_thought

_LEAVES_OUT = "the model's chat template leaves out"
_NEAR_CHARS = 20_000
_CONTENT_OF = {"tool": "a tool's result", "user": "a turn of the user", "assistant": "an answer"}


def check_rendering(chat: Chat, text: str, spans: dict[int, tuple[int, int]], account: Account) -> None:
    """`spans` are those of the taught turns in `text`. A loss that changes what the chat teaches is a `ValueError`."""
    whole = _Finder(text)
    taught = set(chat.taught)
    edges = [0, *chain.from_iterable(spans.values()), len(text)]
    untaught = _Finder("".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)))
    if not all(map(untaught.has, _texts(chat.tools))):
        account.note(f"{_LEAVES_OUT} tool definitions, or a part of them")
    for index, turn in enumerate(chat.messages[: max(spans, default=-1) + 1]):
        role = turn["role"]
        calls = turn.get("tool_calls", [])
        own = _Finder(text[slice(*spans[index])]) if index in spans else whole
        thought, content = split_thought(turn)
        if index in spans and not own.has(thought):
            account.note(f"{_LEAVES_OUT} a thought")
        elif index not in taught and not own.has(thought):
            account.note(f"{_LEAVES_OUT} the thought of a turn that is not taught")
        if not own.has(content):
            if calls:
                account.note(f"{_LEAVES_OUT} the text beside a tool call")
            elif role == "system":
                account.note(f"{_LEAVES_OUT} the system text")
            else:
                raise _changes_the_lesson(_CONTENT_OF[role])
        for call in calls:
            function = call.get("function", call)
            if not all(map(own.has, [function["name"], *_texts(function.get("arguments"), keys=True)])):
                raise _changes_the_lesson("a tool call or its arguments")
        if role != "tool" and not whole.has(turn.get("name", "")):
            account.note(f"{_LEAVES_OUT} the `name` of a turn", minor=True)
        if not all(whole.has(call.get("id", "")) or call["id"].startswith("call0") for call in calls):
            account.note(f"{_LEAVES_OUT} the ids of tool calls", minor=True)


def _changes_the_lesson(what: str) -> ValueError:
    return ValueError(
        f"{_LEAVES_OUT} {what}, so this row would teach something else. "
        "Give the model a template that writes it, in chat_template.jinja, or remove such rows"
    )


def _texts(value: Any, keys: bool = False) -> Iterator[str]:
    """The texts and whole numbers in a value. Templates have their own words for types, truth values and floats."""
    if isinstance(value, dict):
        for key, item in value.items():
            if keys:
                yield key
            if keys or key != "type":
                yield from _texts(item, keys)
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item, keys))
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value)


class _Finder:
    """Looks for pieces without regard to spacing or escaping. They mostly come in order, which keeps that linear."""

    def __init__(self, text: str) -> None:
        self._written = text
        self._written_at = self._at = 0

    @cached_property
    def _text(self) -> str:
        return "".join(self._written.split())

    def has(self, piece: str) -> bool:
        at = self._written.find(piece, self._written_at, self._written_at + len(piece) + _NEAR_CHARS)
        if at >= 0:  # most stand as they are, right after the one before
            self._written_at = at + len(piece)
            return True
        for spelling in _spellings(piece):
            wanted = "".join(spelling.split())
            at = self._text.find(wanted, self._at)
            if at < 0:
                at = self._text.find(wanted)
            if at >= 0:
                self._at = at
                return True
        return False


def _spellings(piece: str) -> Iterator[str]:
    yield piece
    yield json.dumps(piece.strip(), ensure_ascii=False)[1:-1]
    yield json.dumps(piece.strip())[1:-1]
    yield repr(piece.strip())[1:-1]
