"""Recognises what a row is: a text, a chat in one of its spellings, or a question about passages.

Faults are `ValueError`s here; the reader adds the file and line.
"""

import ast
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from diffattn.data.files import MAX_ROW_CHARS
from diffattn.limits import TOO_DEEP, check_nesting

MAX_TURNS = 20_000


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    first_supervised: int = 0  # assistant turns before this one belong to the prompt


@dataclass(frozen=True)
class Passage:
    text: str
    gold: bool  # needed for the answer, so never dropped


@dataclass(frozen=True)
class Question:
    question: str
    passages: list[Passage]
    answers: list[str]  # none: the passages do not answer it
    system: str = ""


Record = Text | Chat | Question

_CHAT = ("messages", "conversations", "conversation")
_QUESTION = ("question", "query")
_PASSAGES = ("passages", "contexts", "ctxs", "documents", "context", "passage")
_ANSWERS = ("answers", "answer")
_REPLY = ("completion", "output", "response", "answer")
_PROMPT = ("prompt", "question", "input")
_SYSTEM = ("system", "system_prompt")
_GOLD_FLAGS = ("gold", "is_gold", "isgold", "is_supporting")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
# A form is recognised by one field from each group. The first that fits wins.
_FORMS = {
    "chat": (_CHAT,),
    "question": (_QUESTION, _PASSAGES),
    "alpaca": (("instruction",), _REPLY),
    "completion": (_PROMPT, _REPLY),
    "text": (("text",),),
}
EXPECTED_FIELDS = (
    "A row needs one of: text; messages; conversations; instruction and output; prompt and completion; "
    "question, context and answers."
)


def normal_key(key: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().strip("\ufeff\"'").strip().lower())


def form_of(keys: Collection[str]) -> str | None:
    return next((form for form, groups in _FORMS.items() if all(set(group) & set(keys) for group in groups)), None)


def records_of(row: Any) -> Iterator[Record]:
    """The records in one row. That is usually one, but an empty row has none and a SQuAD file has many."""
    if isinstance(row, str | list):
        row = {"text" if isinstance(row, str) else "messages": row}
    if row is None:
        return
    fields = _fields(row, "a row")
    filled = [key for key, value in fields.items() if not _is_empty(value)]
    if "qas" in filled:
        for question in _list(fields["qas"], "qas"):
            yield _question({"context": fields.get("context")} | _fields(question, "a question"))
        return
    # Tables and Parquet files give every row every column, so the filled ones say more.
    form = form_of(filled) or form_of(fields)
    wrapped = [fields[key] for key in filled if isinstance(fields[key], list) and isinstance(fields[key][0], dict)]
    if form is None and len(wrapped) == 1:
        for inner in wrapped[0]:
            yield from records_of(inner)
    elif form is None and filled:
        raise ValueError(f"the fields {', '.join(fields)[:200]} fit no known form. {EXPECTED_FIELDS}")
    elif form is not None and any(key in filled for group in _FORMS[form] for key in group):
        yield _BUILDERS[form](fields)


def _text(fields: dict[str, Any]) -> Text:
    return Text(_string(fields["text"], "text"))


def _chat(fields: dict[str, Any]) -> Chat:
    return _with_system(fields, _turns(_first(fields, _CHAT), "messages"))


def _alpaca(fields: dict[str, Any]) -> Chat:
    history = [
        {"role": role, "content": _string(content, "history")}
        for pair in ([] if _is_empty(fields.get("history")) else _list(fields["history"], "history"))
        for role, content in zip(("user", "assistant"), _list(pair, "history"), strict=True)
    ]
    user = {"role": "user", "content": _joined(fields)}
    return _with_system(
        fields, [*history, user, {"role": "assistant", "content": _string(_first(fields, _REPLY), "output")}]
    )


def _completion(fields: dict[str, Any]) -> Chat:
    def side(keys: tuple[str, ...], role: str) -> list[dict[str, Any]]:
        value = _first(fields, keys)
        turns = _decoded(value)
        if isinstance(turns, list) and turns and all(isinstance(turn, dict) and "role" in turn for turn in turns):
            return _turns(turns, keys[0])
        return [{"role": role, "content": _joined(fields) if role == "user" else _string(value, keys[0])}]

    prompt, completion = side(_PROMPT, "user"), side(_REPLY, "assistant")
    chat = _with_system(fields, prompt + completion)
    return Chat(chat.messages, chat.tools, first_supervised=len(chat.messages) - len(completion))


def _joined(fields: dict[str, Any]) -> str:
    """The user's turn, from every field that holds a part of it."""
    parts = {key: _string(fields.get(key), key) for key in ("instruction", "prompt", "context", "question", "input")}
    # A ready-made `prompt` often holds the other fields already.
    return "\n\n".join(part for key, part in parts.items() if part and (key == "prompt" or part not in parts["prompt"]))


def _with_system(fields: dict[str, Any], messages: list[dict[str, Any]]) -> Chat:
    if len(messages) > MAX_TURNS:
        raise ValueError(f"a chat may have at most {MAX_TURNS:,} turns. Split it into several rows.")
    system = _first(fields, _SYSTEM)
    if system is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _string(system, "system")}, *messages]
    return Chat(messages, None if _is_empty(fields.get("tools")) else _list(fields["tools"], "tools"))


def _turns(value: Any, name: str) -> list[dict[str, Any]]:
    messages = []
    for turn in (_fields(turn, f"each of `{name}`") for turn in _list(value, name)):
        role = _first(turn, ("role", "from"))
        if normal_key(role) not in _ROLES:
            raise ValueError(f"a turn has the role {role!r:.50}. Use system, user, assistant or tool.")
        if not turn.keys() & {"content", "value", "text", "tool_calls"}:
            raise ValueError("a turn has no `content`.")
        content = _first(turn, ("content", "value", "text"))
        if isinstance(content, list) and all(isinstance(p, dict) and p.get("type") == "text" for p in content):
            content = "".join(_string(part.get("text"), "content") for part in content)
        extra = {key: turn[key] for key in ("tool_calls", "tool_call_id", "name", "reasoning_content") if turn.get(key)}
        messages.append({"role": _ROLES[normal_key(role)], "content": _string(content, "content"), **extra})
    if not messages:
        raise ValueError(f"`{name}` has no turns.")
    return messages


def _question(fields: dict[str, Any]) -> Question:
    answers = _answers(
        _decoded(fields["answers"]) if _first(fields, _ANSWERS[:1]) is not None else fields.get("answer")
    )
    system, given = _string(_first(fields, _SYSTEM), "system"), _first(fields, _PASSAGES)
    question = _string(_first(fields, _QUESTION), "question").strip()
    if given is None or not question:
        raise ValueError("a question row needs both its question and a passage.")
    decoded = _decoded(given)
    if not (isinstance(decoded, list) and decoded and all(isinstance(item, str | dict) for item in decoded)):
        decoded = [given]
    items = [_fields(item, "a passage") if isinstance(item, dict) else {"text": item} for item in decoded]
    texts = [
        _string(_first(item, ("text", "content", "paragraph_text", *_PASSAGES)), "passage").strip() for item in items
    ]
    if not any(texts):
        raise ValueError("a passage has no `text`.")
    gold = [_first(item, _GOLD_FLAGS) in (True, "true", "True") for item in items]
    if not any(gold):
        gold = [contains_answer(text, answers) for text in texts]
    if not any(gold):  # an answer in other words may need any of them; an unanswerable question keeps its first
        gold = [bool(answers) or index == 0 for index in range(len(texts))]
    return Question(question, [Passage(*pair) for pair in zip(texts, gold, strict=True) if pair[0]], answers, system)


def _answers(value: Any) -> list[str]:
    if isinstance(value, list):
        return [answer for item in value for answer in _answers(item)]
    if isinstance(value, dict):  # SQuAD: {"text": [...]} or {"text": "...", "answer_start": 0}
        if "text" not in (fields := _fields(value, "an answer")):
            raise ValueError("an answer that is an object needs `text`. To teach JSON, put it as text in `answer`.")
        return _answers(fields["text"])
    return [] if _is_empty(value) else [_string(str(value) if isinstance(value, bool) else value, "answers").strip()]


_BUILDERS: dict[str, Callable[[dict[str, Any]], Record]] = {
    "chat": _chat,
    "question": _question,
    "alpaca": _alpaca,
    "completion": _completion,
    "text": _text,
}


def contains_answer(text: str, answers: list[str]) -> bool:
    text = text.casefold()
    return any(answer.casefold() in text for answer in answers)


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be an object, not {value!r:.50}.")
    return {normal_key(key): item for key, item in value.items()}


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if not _is_empty(fields.get(key))), None)


def _is_empty(value: Any) -> bool:
    return value is None or value == [] or value != value or (isinstance(value, str) and not value.strip())  # or NaN


def _decoded(value: Any) -> Any:
    """Parse a table's cell that holds a list or an object, written as JSON or as pandas writes it."""
    if not isinstance(value, str) or value.strip()[:1] + value.strip()[-1:] not in ("[]", "{}"):
        return value
    try:
        decoded = json.loads(value)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError:
        decoded = _python_literal(value)
    check_nesting(decoded)
    return decoded


def _python_literal(value: str) -> Any:
    if re.match(r"""\s*\[['"{].*['"}]\s+['"{]""", value, re.DOTALL) and not re.search(r"""['"}],\s""", value):
        # Python would silently join the items of NumPy's spelling, ['a' 'b'].
        raise ValueError(f"the list {value:.60} has no commas. Write lists as JSON.")
    try:
        return ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def _list(value: Any, name: str) -> list[Any]:
    if not isinstance(value := _decoded(value), list):
        raise ValueError(f"`{name}` must be a list, not {value!r:.50}.")
    return value


def _string(value: Any, name: str) -> str:
    if _is_empty(value):
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"`{name}` must be text, not {value!r:.50}.")
    text = str(value).replace("\r\n", "\n")
    if len(text) > MAX_ROW_CHARS:
        raise ValueError(f"a row may have at most {MAX_ROW_CHARS:,} characters. Split it into several rows.")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError(f"`{name}` holds half of a surrogate pair, so a character was cut in two. Remove it.")
    return text
