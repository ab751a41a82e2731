"""What a model's chat template makes of a chat.

One rule holds for every template. A model is taught all that it must generate after the template's default generation
prompt, and is scored from that prompt.
"""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

from diffattn.data.account import Account
from diffattn.data.completeness import check_rendering
from diffattn.data.forms.names import THOUGHT
from diffattn.data.records import Chat, split_thought
from diffattn.data.turns import STAND_IN, Messages, answer_spans, refuse_too_many, spans_one_at_a_time

_PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Some templates write the date. A fixed one keeps the tokens the same when a run is resumed a day later.
_TODAY = datetime(2025, 1, 1)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_OPEN_THOUGHT = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>\s*\Z")
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")

ASKED = {"role": "user", "content": "\U000f0002"}


@dataclass(frozen=True)
class Lesson:
    """A rendered chat that stops at the end of an answer."""

    text: str
    spans: dict[int, tuple[int, int]]  # by turn, what the model generates
    is_closed: bool  # a special token ends the last answer


def starts_with_bos(tokenizer: Any) -> bool:
    return tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]


def plain_template(tokenizer: Any) -> str:
    """For a base model that has no template of its own."""
    return "{{ bos_token }}" + _PLAIN_TEMPLATE if starts_with_bos(tokenizer) else _PLAIN_TEMPLATE


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._fallback = None if tokenizer.chat_template else plain_template(tokenizer)
        markers = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        longest_first = sorted(markers | set(tokenizer.all_special_tokens), key=len, reverse=True)
        self._marker = re.compile(rf"\s*(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._longest_marker = max(map(len, longest_first), default=0)

    # Scoring

    def prompt(self, messages: Messages) -> str:
        """The text from which a user's model generates the next answer."""
        return self._render(Chat(messages), to_generate=True)

    def whole(self, chat: Chat) -> str:
        return self._render(chat)

    @cached_property
    def opening(self) -> str:
        """What the model generates between the prompt and its answer, such as an empty thought."""
        lesson = self._last_answer(Chat([ASKED, {"role": "assistant", "content": STAND_IN}]))
        return lesson.text[lesson.spans[1][0] :].partition(STAND_IN)[0]

    @cached_property
    def end_of_opening(self) -> str | None:
        """The text after which the answer begins, if the model may write a thought or a header first."""
        tags = _TAG.findall(self.opening)
        closing = [tag for tag in tags if tag[1] == "/"]
        if closing:
            return closing[-1]
        if tags:
            return self.opening.strip()
        return "</think>" if "</think>" in self._source(None) else None

    @property
    def may_think(self) -> bool:
        return self.end_of_opening is not None or "enable_thinking" in self._source(None)

    def answer_in(self, reply: str) -> str:
        """`reply` is all that was generated, with its special tokens. A thought that never ends holds no answer."""
        if self.end_of_opening is None:
            return reply
        if self.end_of_opening in reply:
            return reply.rpartition(self.end_of_opening)[2]
        tags = _TAG.findall(self.opening)
        first_tag = tags[0] if tags else "<think>"
        is_thinking = reply.lstrip().startswith(first_tag) or _OPEN_THOUGHT.search(self.prompt([ASKED]))
        return "" if is_thinking else reply

    # Teaching

    def lessons(self, chat: Chat, account: Account | None = None) -> Iterator[Lesson]:
        """One lesson, or one for each answer if the template rewrites answers once they are history. The last is first.

        With `account`, check that the template wrote all of the chat.
        """
        taught = [turn for turn in chat.taught if _says_something(chat.messages[turn])]
        while len(taught) > 1 and not self._can_be_generated(chat, taught[0]):
            del taught[0]
            if account:
                account.note("an answer before the user's first turn is not taught, since no prompt leads to it")
        if not taught:
            return
        if account and taught[-1] + 1 < len(chat.messages):
            account.note("the turns after the last taught answer are not used")
        for lesson in self._lessons(chat, taught, account):
            if account:
                check_rendering(chat, lesson.text, lesson.spans, account)
            yield lesson

    def _can_be_generated(self, chat: Chat, turn: int) -> bool:
        """Some templates take a greeting only once the user has spoken."""
        so_far = chat.messages[: turn + 1]
        if any(message["role"] == "user" for message in so_far):
            return True
        try:
            return bool(self._render(replace(chat, messages=so_far)))
        except ValueError:
            return False

    def _lessons(self, chat: Chat, taught: list[int], account: Account | None) -> Iterator[Lesson]:
        thinks = any(split_thought(turn)[0] for turn in chat.messages)

        def lesson_of(turn: int) -> Lesson:
            return self._last_answer(replace(chat, messages=chat.messages[: turn + 1]), thinks)

        *earlier, last = taught
        whole = lesson_of(last)
        with_thought = [turn for turn in earlier if split_thought(chat.messages[turn])[0]]
        with_call = [turn for turn in earlier if chat.messages[turn].get("tool_calls")]
        # To try every turn would take quadratic time.
        sampled = {*earlier[:1], *earlier[-1:], *with_thought[:1], *with_call[:1]}
        samples = {turn: lesson_of(turn) for turn in sampled}
        if all(whole.text.startswith(sample.text) for sample in samples.values()):
            history = replace(chat, messages=chat.messages[:last])
            spans = self._earlier_answers(history, earlier, whole.text[: whole.spans[last][0]], thinks)
            if all(self._agrees(sample, turn, spans[turn], whole.text) for turn, sample in samples.items() if turn):
                yield replace(whole, spans=spans | whole.spans)
                return
        yield whole
        refuse_too_many(len(taught))
        if account:
            account.note("the template rewrites earlier answers, so each is an example of its own", minor=True)
        yield from map(lesson_of, reversed(earlier))

    def _agrees(self, alone: Lesson, turn: int, span: tuple[int, int], text: str) -> bool:
        """Whether a turn has the same span in the whole chat as alone. It may have taken in a tool's result."""
        start, end = alone.spans[turn]
        return span == (start, end if alone.is_closed else self._end_of_marker(text, end) or end)

    def _last_answer(self, chat: Chat, thinks: bool = False) -> Lesson:
        """The generation prompt, and after it all that the model must generate for the chat's last turn."""
        *history, answer = chat.messages
        text, start, end = self._locate_last(chat, thinks)
        prompt = self._render(replace(chat, messages=history), thinks, to_generate=True) if history else text[:start]
        opened = _OPEN_THOUGHT.search(prompt)
        before = ""
        if opened and not (text.startswith(prompt) and f"</{opened[1]}>" in text[len(prompt) : end]):
            # The prompt opens a thought that the template's finished chats lack, so the model must learn to close it.
            thought, content = split_thought(answer)
            bare = {key: value for key, value in answer.items() if key != "reasoning_content"} | {"content": content}
            text, start, end = self._locate_last(replace(chat, messages=[*history, bare]), thinks)
            before = f"{thought}\n</{opened[1]}>\n\n"
        elif text.startswith(prompt):
            start = len(prompt)
        else:
            start = self._after_cue(text, 0, start)
        closed_at = self._end_of_marker(text, end)
        taught = prompt + before + text[start : closed_at or end]
        return Lesson(taught, {len(history): (len(prompt), len(taught))}, is_closed=bool(closed_at))

    def _end_of_marker(self, text: str, end: int) -> int | None:
        """The end of the special token after an answer. `end` lies within it if a call has a token of its own."""
        for nearby in self._marker.finditer(text, max(end - self._longest_marker, 0), end + self._longest_marker):
            if nearby.start() < end < nearby.end():
                return nearby.end()
        mark = self._marker.match(text, end)
        return mark.end() if mark else None

    def _locate_last(self, chat: Chat, thinks: bool) -> tuple[str, int, int]:
        """The rendered chat, and where the words of its last turn start and end."""

        def render(messages: Messages) -> str:
            return self._render(replace(chat, messages=messages), thinks)

        text, answer = render(chat.messages), chat.messages[-1]
        if len(answer) == 2 and self._around_answer:  # An answer that stands as it is needs no second rendering.
            before, after = self._around_answer
            if answer["content"] and text.endswith(before + answer["content"] + after):
                return text, len(text) - len(after) - len(answer["content"]), len(text) - len(after)
        (span,) = spans_one_at_a_time(render, chat.messages, [len(chat.messages) - 1], text)
        return text, *span

    @cached_property
    def _around_answer(self) -> tuple[str, str] | None:
        """What the template writes between a question and a plain answer, and after that."""
        with suppress(ValueError):
            text = self._render(Chat([ASKED, {"role": "assistant", "content": STAND_IN}]))
            before, after = text.partition(ASKED["content"])[2].split(STAND_IN)
            return before, after
        return None

    def _earlier_answers(self, chat: Chat, turns: list[int], text: str, thinks: bool) -> dict[int, tuple[int, int]]:
        def render(messages: Messages) -> str:
            return self._render(replace(chat, messages=messages), thinks, to_generate=True)

        spans = {}
        done = 0
        for turn, (start, end) in zip(turns, answer_spans(render, chat.messages, turns, text), strict=True):
            spans[turn] = (self._after_cue(text, done, max(start, done)), self._end_of_marker(text, end) or end)
            done = spans[turn][1]
        return spans

    def _after_cue(self, text: str, earliest: int, start: int) -> int:
        """Where generation begins for an answer whose words begin at `start`. A header may stand in between."""
        found = text.rfind(self._cue, earliest, start) if self._cue else -1
        return start if found < 0 else found + len(self._cue)

    @cached_property
    def _cue(self) -> str:
        """What the generation prompt adds to a chat, or else what ends the user's turn."""
        try:
            with_cue = self.prompt([ASKED])
            without = self._render(Chat([ASKED]))
        except ValueError:  # the template takes only chats of another kind
            return ""
        return with_cue[len(commonprefix([with_cue, without])) :] or with_cue.rpartition(ASKED["content"])[2]

    # Rendering

    def _render(self, chat: Chat, thinks: bool = False, to_generate: bool = False) -> str:
        """Only a chat that holds thoughts asks for thinking. Any other gets the template's default."""
        options = {"enable_thinking": True} if thinks else {}
        messages = list(map(self._spelled, chat.messages))
        return self._apply(messages, chat.tools, add_generation_prompt=to_generate, **options)

    def _spelled(self, turn: dict[str, Any]) -> dict[str, Any]:
        """A turn as this template needs it."""
        if turn["role"] == "assistant" and turn["content"].lstrip().startswith("<think>") and self._takes_thoughts:
            thought, content = split_thought(turn)
            turn = turn | {"reasoning_content": thought, "content": content}
        if "reasoning_content" in turn:
            turn = turn | dict.fromkeys(THOUGHT, turn["reasoning_content"])
        if "function" in turn.get("tool_calls", [{}])[0] and not self._takes_objects:
            calls = copy.deepcopy(turn["tool_calls"])
            for call in calls:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            turn = turn | {"tool_calls": calls}
        return turn

    @cached_property
    def _takes_thoughts(self) -> bool:
        """Whether the template writes a thought that is given beside the content."""
        answer = {"role": "assistant", "content": "a"} | dict.fromkeys(THOUGHT, STAND_IN)
        with suppress(ValueError):
            return STAND_IN in self._apply([ASKED, answer], None, enable_thinking=True)
        return False

    @cached_property
    def _takes_objects(self) -> bool:
        """Most templates take a call's arguments as an object. The others paste them in, and so need JSON text."""
        call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
        chat: Messages = [ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}]
        for tools in (None, [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]):
            with suppress(ValueError):
                return "{'key'" not in self._apply(chat, tools)
        return False

    def _source(self, tools: list[Any] | None) -> str:
        return _with_fixed_date(self._tokenizer.get_chat_template(self._fallback, tools))

    def _apply(self, messages: Messages, tools: list[Any] | None, **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self._source(tools), tokenize=False, **options
            )
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the model's chat template rejects this chat: {error}") from error


@lru_cache
def _with_fixed_date(template: str) -> str:
    return _DATE_CALL.sub(lambda call: json.dumps(_TODAY.strftime(call[2])), template)


def _says_something(turn: dict[str, Any]) -> bool:
    return bool(turn["content"].strip() or turn.get("tool_calls") or turn.get("reasoning_content"))
