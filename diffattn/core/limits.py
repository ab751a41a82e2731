"""Limits on the shape of JSON and YAML input. A fault is a `ValueError`, to which the caller adds the file's name."""

from itertools import chain
from typing import Any

import yaml

# Far above what a tool's schema needs, and below the few hundred at which recursive code fails.
MAX_NESTING = 100
MAX_YAML_VALUES = 20_000
MAX_YAML_CHARS = 1_000_000

TOO_DEEP = f"this is nested too deeply (the limit is {MAX_NESTING} levels)"


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return
        level = [item for held in containers for item in (held.values() if isinstance(held, dict) else held)]
    raise ValueError(TOO_DEEP)


def check_yaml(text: str) -> None:
    """Measure a document as if each alias were written out, since a few lines of them can stand for gigabytes."""
    if len(text) > MAX_YAML_CHARS:
        raise ValueError(f"it is longer than the limit of {MAX_YAML_CHARS:,} characters")
    try:
        root = yaml.compose(text, yaml.SafeLoader)  # An alias is the very node that it names, so this stays small.
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    values = characters = 0
    pending = [(root, 0)] if root else []
    while pending:
        node, depth = pending.pop()
        values += 1
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        elif depth == MAX_NESTING:
            raise ValueError(TOO_DEEP)
        else:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            pending += [(child, depth + 1) for child in children]
        if values + len(pending) > MAX_YAML_VALUES or characters > MAX_YAML_CHARS:
            raise ValueError(
                f"with its aliases written out, it passes the limit of {MAX_YAML_VALUES:,} values "
                f"or {MAX_YAML_CHARS:,} characters"
            )
