"""Brings tool calls and definitions into the one spelling that Transformers' chat templates expect."""

import json
from collections.abc import Container
from typing import Any

from diffattn.data.account import Account
from diffattn.data.forms import names
from diffattn.data.forms.cells import FromText, decoded
from diffattn.data.forms.fields import Fields, as_list

KEPT_NULL = "a null in a tool's definition, call or result is kept as null"
_DROPPED_NULL = "a null in a tool's data is dropped, since Arrow may have added it. JSON text would keep it"


def without_nulls(value: Any, but: Container[str] = ()) -> Any:
    """Those under the keys in `but` stay."""
    if isinstance(value, dict):
        return {key: without_nulls(item, but) for key, item in value.items() if item is not None or key in but}
    return [without_nulls(item, but) for item in value] if isinstance(value, list) else value


def _may_be_padded(value: Any, account: Account) -> bool:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    return account.is_arrow and not isinstance(value, FromText)


def as_written(value: Any, account: Account) -> Any:
    bare = without_nulls(value)
    if bare == value:
        return value
    if _may_be_padded(value, account):
        account.note(_DROPPED_NULL)
        return bare
    account.note(KEPT_NULL, minor=True)
    return value


def definitions(row: Fields) -> list[Any] | None:
    return [_definition(decoded(tool), row.account) for tool in as_list(row.take(*names.TOOLS), "tools")] or None


def _definition(given: Any, account: Account) -> Any:
    """In a schema, only a default or a constant can be null."""
    may_be_null = () if _may_be_padded(given, account) else ("default", "const")
    tool = without_nulls(given, but=may_be_null)
    if tool != without_nulls(tool):
        account.note(KEPT_NULL, minor=True)
    if isinstance(tool, dict) and "name" in tool and "function" not in tool:
        tool.pop("type", None)
        return {"type": "function", "function": tool}
    return tool


def calls_in(turn: Fields, value: Any, name: str) -> list[dict[str, Any]]:
    value = decoded(value)
    items = value if isinstance(value, list) else [value] if without_nulls(value) else []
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
        arguments = as_written(arguments, outer.account)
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


def drop_undeclared_nulls(messages: list[dict[str, Any]], tools: list[Any]) -> None:
    """A file that was exported from Arrow keeps the nulls that it added. A tool's own schema tells those apart."""
    declared = {}
    for tool in tools:
        match tool:
            case {"function": {"name": str(name), "parameters": {"properties": dict(properties)}}}:
                declared[name] = properties
    for turn in messages:
        for made in turn.get("tool_calls", ()):
            function = made["function"]
            known = declared.get(function["name"], function["arguments"])
            function["arguments"] = {k: v for k, v in function["arguments"].items() if v is not None or k in known}


def as_json(value: Any, account: Account) -> str:
    return json.dumps(as_written(value, account), ensure_ascii=False, default=str)
