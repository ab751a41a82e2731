"""Reads the turns of a chat."""

from dataclasses import dataclass, field
from typing import Any

from diffattn.data.forms import names, tools
from diffattn.data.forms.cells import decoded
from diffattn.data.forms.fields import Fields, as_list, as_text, normal_key
from diffattn.data.records import Chat

Turns = list[dict[str, Any]]

MAX_TURNS = 20_000
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_CONTENT = ("content", "value", "text", "parts", "refusal")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_BAD = "marked_bad"


def is_turns(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) and not {"role", "from"}.isdisjoint(turn) for turn in value)
    )


def read_turns(row: Fields, value: Any, name: str) -> Turns:
    listed = as_list(value, name)
    if len(listed) > MAX_TURNS:
        raise ValueError(f"a chat may have at most {MAX_TURNS:,} turns. Split it into several rows.")
    if not listed:
        raise ValueError(f"`{name}` has no turns.")
    return [turn for item in listed for turn in _turns(row.inner(item, name))]


def as_chat(row: Fields, turns: Turns, first_supervised: int = 0) -> Chat:
    """Complete a chat from the fields that stand beside its turns."""
    if turns[0]["role"] != "system" and row.key(*names.SYSTEM):
        turns = [{"role": "system", "content": row.text(*names.SYSTEM)}, *turns]
        if first_supervised:
            first_supervised += 1
    # Beside the turns, `reasoning` is more often a remark about the row than the model's own thought.
    thought = row.key("reasoning_content", "thinking")
    if thought and turns[-1]["role"] == "assistant" and "reasoning_content" not in turns[-1]:
        turns[-1]["reasoning_content"] = row.text(thought)
    tools.link_results(turns)
    bad = frozenset(index for index, turn in enumerate(turns) if turn.pop(_BAD, False))
    if bad:
        row.account.note("a turn that is marked as bad stays in its chat, and is not taught", minor=True)
    defined = tools.definitions(row)
    tools.drop_undeclared_nulls(turns, defined or [])
    return Chat(turns, defined, first_supervised, bad)


@dataclass
class _Content:
    """What one turn holds."""

    is_bad: bool
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: Turns = field(default_factory=list)

    def add(self, part: Fields) -> None:
        kind = part.take("type") or "text"
        self.is_bad |= _is_bad(part)
        if kind in ("thinking", "reasoning"):
            self.thoughts.append(part.text(*names.THOUGHT, *_CONTENT))
        elif kind in ("tool_use", "tool_call", "function_call"):
            self.calls += tools.calls_in(part, part.take("value"), "value") or [tools.call(part)]
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.take("content"), "tool_call_id": part.take("tool_use_id")}
            self.results += _turns(part.inner(result, "content"))
        elif kind in _TEXT_PARTS and part.has(*_CONTENT):
            # A part of only spaces counts as empty, but it keeps its neighbours apart.
            strings = [part.values[key] for key in _CONTENT if isinstance(part.values.get(key), str)]
            self.texts.append(part.text(*_CONTENT) or "".join(strings[:1]))
        else:
            raise ValueError(f"a turn has a part of the type {kind!r:.50} without text. Only text can be trained on.")


def _turns(turn: Fields) -> Turns:
    """That is one turn, unless it holds the results of tools among its parts."""
    given = turn.take("role", "from")
    role = _ROLES.get(normal_key(given)) if isinstance(given, str) else None
    if role is None:
        raise ValueError(f"a turn has the role {given!r:.50}. Use system, user, assistant or tool.")
    if not turn.has(*_CONTENT, "tool_calls", "function_call"):
        raise ValueError("a turn has no `content`.")
    value = turn.take(*_CONTENT)
    content = _Content(_is_bad(turn))
    if role == "call":
        role = "assistant"
        content.calls = _spoken_calls(turn, value, content.texts)
    elif role == "tool" and isinstance(value, dict | list) and not _is_parts(value):
        content.texts.append(tools.as_json(value, turn.account))
    else:
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, dict):
                content.add(turn.inner(part, "content"))
            else:
                content.texts.append(as_text(part, "content") or (part if isinstance(part, str) else ""))
    message: dict[str, Any] = {key: turn.text(key) for key in ("tool_call_id", "name")}
    if role == "assistant":
        calls = content.calls + tools.calls_in(turn, turn.take("tool_calls", "function_call"), "tool_calls")
        thought = "".join(content.thoughts) or turn.text(*names.THOUGHT, "thought")
        message |= {"tool_calls": calls, "reasoning_content": thought, _BAD: content.is_bad}
    elif content.calls or content.thoughts or turn.key("tool_calls", "function_call"):
        raise ValueError(f"a turn of the {role} holds a thought or a tool call, which only the assistant can have.")
    message = {"role": role, "content": "".join(content.texts)} | {key: item for key, item in message.items() if item}
    return content.results if content.results and not content.texts else [*content.results, message]


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _is_bad(fields: Fields) -> bool:
    mark = fields.bad_mark()
    if mark:
        fields.take(mark)
    return mark is not None


def _spoken_calls(turn: Fields, content: Any, texts: list[str]) -> list[dict[str, Any]]:
    """ShareGPT gives calls as the JSON text of a turn, which may begin with a thought."""
    if isinstance(content, str):
        thought, end, content = content.rpartition("</think>")
        texts.append(thought + end)
        content = decoded(content.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
    if not isinstance(content, dict | list):
        raise ValueError(f"a call must be JSON with `name` and `arguments`, not {content!r:.50}.")
    return tools.calls_in(turn, content, "value")
