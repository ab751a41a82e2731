"""Checks that the chat template wrote all of a chat. Templates skip what they do not know, without a word."""

import json
from collections.abc import Iterator
from typing import Any

from diffattn.data.account import Account
from diffattn.data.records import Chat, split_thought


def check_rendering(chat: Chat, text: str, spans: dict[int, tuple[int, int]], account: Account) -> None:
    """`spans` are those of the taught turns in `text`. A loss that changes what the chat teaches is a `ValueError`."""
    whole, last = _Finder(text), max(spans, default=-1)
    taught = set(chat.taught)

    def lose(what: str, fatal: bool = False, minor: bool = False) -> None:
        if fatal:
            raise ValueError(
                f"the model's chat template leaves out {what}, so this row would teach something else. "
                "Give the model a template that writes it, in chat_template.jinja, or remove such rows"
            )
        account.note(f"the model's chat template leaves out {what}", minor)

    edges = [0, *(edge for span in spans.values() for edge in span), len(text)]
    untaught = "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    if not all(map(_Finder(untaught).has, _texts(chat.tools))):
        lose("tool definitions, or a part of them")
    for index, turn in enumerate(chat.messages[: last + 1]):
        role, calls = turn["role"], turn.get("tool_calls", [])
        own = _Finder(text[slice(*spans[index])]) if index in spans else whole
        thought, content = split_thought(turn)
        if index in spans and not own.has(thought):
            lose("a thought")
        elif index not in taught and not own.has(thought):
            lose("the thought of a turn that is not taught")
        if not own.has(content):
            kinds = {"system": "the system text", "tool": "a tool's result", "user": "a turn of the user"}
            lose(
                "the text beside a tool call" if calls else kinds.get(role, "an answer"), role != "system" and not calls
            )
        functions = [call.get("function", call) for call in calls]
        if not all(own.has(piece) for f in functions for piece in (f["name"], *_texts(f.get("arguments"), keys=True))):
            lose("a tool call or its arguments", fatal=True)
        if role != "tool" and not whole.has(turn.get("name", "")):
            lose("the `name` of a turn", minor=True)
        if not all(whole.has(call.get("id", "")) or call["id"].startswith("call0") for call in calls):
            lose("the ids of tool calls", minor=True)


def _texts(value: Any, keys: bool = False) -> Iterator[str]:
    """The texts and whole numbers in a value. Templates have their own words for types, truth values and floats."""
    if isinstance(value, dict):
        for key, item in value.items():
            if keys or key != "type":
                yield from [key] * keys
                yield from _texts(item, keys)
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item, keys))
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value)


class _Finder:
    """Looks for pieces without regard to spacing or escaping. They mostly come in order, which keeps that linear."""

    def __init__(self, text: str) -> None:
        self._text, self._at = "".join(text.split()), 0

    def has(self, piece: str) -> bool:
        for spell in (str, _quoted, _escaped, _printed):
            wanted = "".join(spell(piece).split())
            if (at := self._text.find(wanted, self._at)) >= 0 or (at := self._text.find(wanted)) >= 0:
                self._at = at
                return True
        return False


def _quoted(piece: str) -> str:
    return json.dumps(piece.strip(), ensure_ascii=False)[1:-1]


def _escaped(piece: str) -> str:
    return json.dumps(piece.strip())[1:-1]


def _printed(piece: str) -> str:
    return repr(piece.strip())[1:-1]
