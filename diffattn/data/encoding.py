"""Turns records into token ids, and marks the tokens to learn."""

import copy
import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from typing import Any

import numpy as np

from diffattn.data.account import Account
from diffattn.data.completeness import check_rendering
from diffattn.data.prompts import as_chat
from diffattn.data.records import Chat, Question, Text
from diffattn.data.tokenizing import WINDOW_CHARS, tokenize
from diffattn.data.turns import STAND_IN, Messages, answer_spans, spans_one_at_a_time
from diffattn.errors import CheckpointError, DataError

# For a base model that has no template of its own.
_PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
)
# Some templates write the date. A fixed one keeps the tokens the same when a run is resumed a day later.
_TODAY, _DATE_CALL = datetime(2025, 1, 1), re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")

_ASKED = {"role": "user", "content": "\U000f0002"}


@dataclass(frozen=True)
class Example:
    ids: list[int]
    supervised: list[bool]


def _thinks(record: Chat) -> bool:
    return any("reasoning_content" in turn or "</think>" in turn["content"] for turn in record.messages)


class Encoder:
    def __init__(self, tokenizer: Any, format_1: bool = False, rows: int | None = None) -> None:
        """`format_1` finds a long chat's answers as a run of that format did, which differs under a few templates.

        `rows` is the size of the model's embedding.
        """
        if not getattr(tokenizer, "is_fast", False):
            raise CheckpointError(
                "This model's tokenizer cannot tell where its tokens stand. It needs a tokenizer.json."
            )
        self.tokenizer, self._rows = tokenizer, rows
        self._answer_spans = spans_one_at_a_time if format_1 else answer_spans
        self._template = None if tokenizer.chat_template else _PLAIN_TEMPLATE
        starts_with_bos = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
        self.bos: list[int] = [tokenizer.bos_token_id] if starts_with_bos else []
        self.eos: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        markers = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        longest_first = sorted(markers | set(tokenizer.all_special_tokens), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def tokens(self, text: str) -> list[int]:
        if len(text) > WINDOW_CHARS:
            return self._embedded([token for token, _, _ in tokenize(self.tokenizer, text)])
        return self._embedded(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _embedded(self, ids: list[int]) -> list[int]:
        if self._rows and (last := max(ids, default=0)) >= self._rows:
            raise DataError(
                f"The token {self.tokenizer.convert_ids_to_tokens(last)} has the id {last}, and the model's embedding "
                f"has only {self._rows} rows. Call `resize_token_embeddings` on the model, and save it again."
            )
        return ids

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def text(self, record: Text, seq_len: int) -> Iterator[Example]:
        """Cut a text into pieces that fit. Each starts with BOS if the model uses it, and the last ends with EOS."""
        ids = self.tokens(record.text)
        if self.bos and ids[:1] == self.bos:
            del ids[0]
        if ids[-1:] != self.eos:
            ids += self._embedded(self.eos)
        step = seq_len - len(self.bos)
        pieces = (self.bos + ids[start : start + step] for start in range(0, len(ids), step))
        return (Example(piece, [False] + [True] * (len(piece) - 1)) for piece in pieces if len(piece) > 1)

    def chat(self, record: Chat, account: Account | None = None) -> Example:
        """Encode a chat. Only the assistant's words and the ends of its turns are supervised.

        With `account`, check that the template wrote all of it.
        """
        thinks = _thinks(record)

        def render(messages: Messages) -> str:
            return self._render(replace(record, messages=messages), thinks)

        text = render(record.messages)
        spans = self._answer_spans(render, record.messages, turns := record.taught, text)
        if account:
            check_rendering(record, text, dict(zip(turns, spans, strict=True)), account)
            if not thinks and self._opening:
                account.note(f"generation will begin with {self._opening!r:.60}, and the answer is taught without that")
        spans = [(start, end) for start, end in spans if start < end]
        marks = [self._end_of_turn.match(text, end) for _, end in spans]
        spans = [(start, mark.end() if mark else end) for (start, end), mark in zip(spans, marks, strict=True)]
        if spans:
            text = text[: spans[-1][1]]  # nothing after the last answer is learned

        learned = np.zeros(len(text) + 2, np.int32)  # by character, after a zero
        for start, end in spans:
            learned[start + 1 : end + 1] = 1
        tokens, starts, ends = np.fromiter(tokenize(self.tokenizer, text), np.dtype((np.int64, 3))).T
        before = learned.cumsum(dtype=np.int32)
        ids, supervised = tokens.tolist(), (before[np.maximum(ends, starts + 1)] > before[starts]).tolist()
        if spans and marks[-1] is None:  # the template ends a turn with plain text, and the model must learn to stop
            ids, supervised = ids + self.eos, supervised + [True] * len(self.eos)
        lead = self.lead
        return Example(self._embedded(lead + ids), [False, *([False] * len(lead) + supervised)[1:]])

    def question(
        self, row: Question, prompt: str, seq_len: int, account: Account | None = None
    ) -> tuple[Example, Question]:
        """Encode a question, dropping distractors until it fits. Also returns the question as it is then."""
        example = self.chat(as_chat(row, prompt), account)
        kept = dict(enumerate(row.passages))
        spare = deque(index for index, passage in kept.items() if not passage.gold)
        while len(example.ids) > seq_len and spare:
            excess = len(example.ids) - seq_len
            while excess > 0 and spare:
                # From either side in turn, so that the gold passage keeps its relative place.
                excess -= len(self.tokens(kept.pop(spare.pop() if len(kept) % 2 else spare.popleft()).text + "\n\n"))
            example = self.chat(as_chat(replace(row, passages=list(kept.values())), prompt))
        return example, replace(row, passages=list(kept.values()))

    def prompt(self, messages: list[dict[str, Any]]) -> list[int]:
        """The ids from which the model generates the next answer."""
        return self.lead + self.tokens(self.prompt_text(messages))

    def prompt_text(self, messages: list[dict[str, Any]]) -> str:
        """The text before the answer, as in training. A template's own generation prompt may open a thought."""
        text = self._render(Chat([*messages, {"role": "assistant", "content": STAND_IN}]))
        return text.rpartition(STAND_IN)[0].rstrip(" ")  # a space belongs to the answer's first token

    def decode_runs(self, example: Example) -> list[tuple[str, bool]]:
        """The example as text, in runs that are supervised or not."""
        runs = groupby(zip(example.ids, example.supervised, strict=True), key=lambda pair: pair[1])
        return [(self.tokenizer.decode([token for token, _ in run]), supervised) for supervised, run in runs]

    @cached_property
    def end_token(self) -> int | None:
        """The token that is taught at the end of an answer."""
        return self.chat(Chat([_ASKED, {"role": "assistant", "content": "a"}])).ids[-1] if self.eos else None

    @cached_property
    def _opening(self) -> str:
        """What the template's generation prompt puts before an answer, and its finished chats do not."""
        try:
            taught = self.prompt_text([_ASKED])
            asked = self.tokenizer.apply_chat_template(
                [_ASKED], chat_template=self._template, tokenize=False, add_generation_prompt=True
            )
        except Exception:  # it takes only chats of another kind
            return ""
        taught, asked = (text.rpartition(_ASKED["content"])[2].rstrip() for text in (taught, asked))
        return asked[len(commonprefix([taught, asked])) :].strip()

    @cached_property
    def _takes_objects(self) -> bool:
        """Most templates take a call's arguments as an object. The others paste them in, and so need JSON text."""
        call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
        chat: Messages = [_ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}]
        for tools in (None, [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]):
            with suppress(ValueError):
                return "{'key'" not in self._apply(chat, tools, False)
        return False

    @property
    def lead(self) -> list[int]:
        """The text to put before a rendered chat. A model's own template writes its BOS, and so needs none."""
        return self.bos if self._template else []

    def _render(self, record: Chat, thinks: bool = False) -> str:
        return self._apply(list(map(self._spelled, record.messages)), record.tools, thinks)

    def _spelled(self, turn: dict[str, Any]) -> dict[str, Any]:
        """A turn as this template needs it."""
        if "reasoning_content" in turn:
            turn = turn | dict.fromkeys(("thinking", "reasoning"), turn["reasoning_content"])
        if "function" in turn.get("tool_calls", [{}])[0] and not self._takes_objects:
            calls = copy.deepcopy(turn["tool_calls"])
            for call in calls:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            turn = turn | {"tool_calls": calls}
        return turn

    def _apply(self, messages: Messages, tools: list[Any] | None, thinks: bool) -> str:
        try:
            template = self.tokenizer.get_chat_template(self._template, tools)
            template = _DATE_CALL.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), template)
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, tokenize=False, enable_thinking=thinks
            )
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the model's chat template rejects this chat: {error}") from error
