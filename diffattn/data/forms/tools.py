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
    return [_definition(tool) for tool in as_list(row.take(*names.TOOLS), "tools")] or None


def _definition(given: Any) -> Any:
    tool = without_nulls(decoded(given))
    if isinstance(tool, dict) and "name" in tool and "function" not in tool:
        tool.pop("type", None)
        return {"type": "function", "function": tool}
    return tool


def calls_in(turn: Fields, value: Any, name: str) -> list[dict[str, Any]]:
    value = without_nulls(decoded(value)) or []
    items = value if isinstance(value, list) else [value]
    return [call(turn.inner(item, name)) for item in items]


def call(outer: Fields) -> dict[str, Any]:
    outer.take("type")
    function = outer.inner(outer.take("function"), "function") if outer.key("function") else outer
    name = function.text("name")
    if not name:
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
            waiting = {}
            for made in turn["tool_calls"]:
                made.setdefault("id", f"call{count:05}")  # Mistral's templates insist on nine letters or digits.
                waiting[made["id"]] = made["function"]["name"]
                count += 1
        elif turn["role"] == "tool" and waiting:
            call_id = turn.setdefault("tool_call_id", next(iter(waiting)))
            if call_id in waiting:
                turn.setdefault("name", waiting.pop(call_id))


def as_json(value: Any) -> str:
    return json.dumps(without_nulls(value), ensure_ascii=False, default=str)
