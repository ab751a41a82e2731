"""Dataclasses to JSON and back, by their annotations. pydantic would serve, but a GPU image may lack it."""

from dataclasses import fields, is_dataclass
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints


def to_json(value: Any) -> Any:
    """A setting with the trait `may_change` only suits a machine, and is left out."""
    if is_dataclass(value):
        kept = (field.name for field in fields(value) if not field.metadata.get("may_change"))
        return {name: to_json(getattr(value, name)) for name in kept}
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, frozenset):
        return sorted(value)
    return list(map(to_json, value)) if isinstance(value, list | tuple) else value


def from_json(kind: Any, value: Any) -> Any:
    """A missing key gets its field's default. A value of the wrong shape is a `TypeError` or an `AttributeError`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if NoneType in arguments:
        return None if value is None else from_json(arguments[0], value)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{name: from_json(hints[name], item) for name, item in value.items() if name in hints})
    if origin is dict:
        return {key: from_json(arguments[1], item) for key, item in value.items()}
    if origin in (list, frozenset) and value is not None:
        return origin(from_json(arguments[0], item) for item in value)
    return tuple(value) if origin is tuple else value
