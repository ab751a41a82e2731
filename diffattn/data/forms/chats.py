"""Chats as lists of turns, in OpenAI's, ShareGPT's and Anthropic's spellings, and rows that prefer one answer."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from diffattn.data.account import REJECTED, Account
from diffattn.data.forms import names
from diffattn.data.forms.answers import replies_of
from diffattn.data.forms.cells import decoded
from diffattn.data.forms.exchanges import asked, history
from diffattn.data.forms.fields import Fields, LeftOut, as_text
from diffattn.data.forms.passages import passage_texts
from diffattn.data.forms.turns import Turns, as_chat, is_turns, read_turns
from diffattn.data.records import Chat

_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def chat(row: Fields) -> Chat:
    turns = read_turns(row, row.take(*names.CHAT), row.key(*names.CHAT) or "messages")
    first = 0
    if turns[-1]["role"] != "assistant" and row.key(*names.REPLY):
        first = len(turns)
        turns += _answer(row, replies_of(row)[0], "completion")
    if key := row.key(*names.PASSAGES):
        said = "".join(turn["content"] for turn in turns)
        if not all(text in said for text in passage_texts(row, titles=False)):
            raise ValueError(f"`{key}` is not in the chat's turns. Put it there, or leave it out with --columns {key}=")
    return as_chat(row, turns, first)


def preference(row: Fields) -> Chat:
    """Only the chosen answer is taught. The turns that both sides share may be bad ones, so they are the prompt."""
    chosen = row.take(*names.CHOSEN)
    rejected = row.take(*names.REJECTED)
    if chosen == rejected:
        raise LeftOut("its chosen and rejected answers are the same")
    if rejected is not None:
        row.account.note(REJECTED, minor=True)
    turns = _answer(row, chosen, "chosen")
    if not any(turn["role"] == "user" for turn in turns):
        if row.key(*names.CHAT):
            before = read_turns(row, row.take(*names.CHAT), "messages")
        else:
            before = history(row) + asked(row)
        if not any(turn["role"] == "user" and turn["content"] for turn in before):
            raise ValueError("`chosen` has no question, and the row has no `prompt`.")
        return _with_rejected(as_chat(row, before + turns, len(before)), rejected)
    others = _answer(Fields({}, row.account), rejected, "rejected") if rejected is not None else turns[:-1]
    for index, (ours, theirs) in enumerate(zip(turns, others, strict=False)):
        if ours != theirs:
            return _with_rejected(as_chat(row, turns, index), rejected)
    return as_chat(row, turns, len(others))


def _with_rejected(chosen: Chat, rejected: Any) -> Chat:
    """It stays a row to train on, even if its other side cannot be read or answers another prompt."""
    with suppress(ValueError, LeftOut):
        row, prompt = Fields({}, Account()), chosen.messages[: chosen.first_supervised]
        turns = as_chat(row, _answer(row, rejected, "rejected")).messages
        shared = [turn for turn in prompt if turn["role"] != "system"]
        answer = [turn for turn in turns if turn["role"] != "system"]
        answer = answer[len(shared) :] if answer[: len(shared)] == shared else answer
        if answer and answer[0]["role"] == "assistant" and (answer[0]["content"] or answer[0].get("tool_calls")):
            return replace(chosen, rejected=prompt + answer)
    return chosen


def _answer(row: Fields, value: Any, name: str) -> Turns:
    found = decoded(value)
    if isinstance(found, dict):
        found = [found]
    if is_turns(found):
        return read_turns(row, found, name)
    text = as_text(value, name)
    if name != "completion" and _SPEAKER.match(text):  # a whole transcript, as in Anthropic's HH-RLHF
        parts = _SPEAKER.split(text)
        return read_turns(row, [{"role": r, "content": c} for r, c in zip(parts[1::2], parts[2::2], strict=True)], name)
    return [{"role": "assistant", "content": text}]
