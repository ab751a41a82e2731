"""Brings tool calls and definitions into the one spelling that Transformers' chat templates expect."""

import json
from typing import Any

from diffattn.data.forms import names
from diffattn.data.forms.cells import decoded
from diffattn.data.forms.fields import Fields, as_list


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def definitions(row: Fields) -> list[Any] | None:
    tools = [without_nulls(decoded(tool)) for tool in as_list(row.take(*names.TOOLS), "tools")]
    is_bare = [isinstance(tool, dict) and "name" in tool and "function" not in tool for tool in tools]
    return [
        {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}} if bare else tool
        for tool, bare in zip(tools, is_bare, strict=True)
    ] or None


def calls_in(turn: Fields, value: Any, name: str) -> list[dict[str, Any]]:
    value = without_nulls(decoded(value))
    return [call(turn.inner(item, name)) for item in (value if isinstance(value, list) else [value] if value else [])]


def call(outer: Fields) -> dict[str, Any]:
    outer.take("type")
    function = outer.inner(outer.take("function"), "function") if outer.key("function") else outer
    if not (name := function.text("name")):
        raise ValueError("a tool call has no `name`.")
    arguments = function.take("arguments", "parameters", "input", "args") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = decoded(arguments)
    else:
        arguments = without_nulls(arguments)
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of a call to {name:.50} must be a JSON object, not {arguments!r:.50}.")
    identity = {"id": outer.text("id", "call_id")} if outer.key("id", "call_id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def link_results(messages: list[dict[str, Any]]) -> None:
    """Give each call an id, and each result its call's id and name. The older spellings have none."""
    waiting: dict[str, str] = {}
    count = 0
    for turn in messages:
        if "tool_calls" in turn:
            calls = list(enumerate(turn["tool_calls"], count))
            # Mistral's templates insist on nine letters or digits.
            waiting = {c.setdefault("id", f"call{number:05}"): c["function"]["name"] for number, c in calls}
            count += len(calls)
        elif turn["role"] == "tool" and waiting and turn.setdefault("tool_call_id", next(iter(waiting))) in waiting:
            turn.setdefault("name", waiting.pop(turn["tool_call_id"]))


def as_json(value: Any) -> str:
    return json.dumps(without_nulls(value), ensure_ascii=False, default=str)
