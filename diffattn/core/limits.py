"""Limits on the shape of JSON and YAML input. A fault is a `ValueError`, to which the caller adds the file's name."""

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
        if not (containers := [item for item in level if isinstance(item, dict | list | tuple)]):
            return
        level = [item for held in containers for item in (held.values() if isinstance(held, dict) else held)]
    raise ValueError(TOO_DEEP)


def check_yaml(text: str) -> None:
    """Measure a document as if each alias were written out, since a few lines of them can stand for gigabytes."""
    if len(text) > MAX_YAML_CHARS:
        raise ValueError(f"it is longer than the limit of {MAX_YAML_CHARS:,} characters")
    values = characters = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}  # the values, characters and levels behind each
    open_collections: list[list[Any]] = []  # each with its anchor, the two counts before it, and the levels inside it
    for event in yaml.parse(text, yaml.SafeLoader):
        levels = 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (0, 0, MAX_NESTING + 1)  # an alias to it from within has no end
            open_collections.append([event.anchor, values, characters, 0])
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before, inside = open_collections.pop()
            levels = inside + 1
            anchors[anchor] = (values - values_before, characters - characters_before, levels)
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = (1, len(event.value), 0)
            count, length, levels = anchors.get(event.anchor, (0, 0, 0))
            values, characters = values + count, characters + length
        if open_collections:
            open_collections[-1][3] = max(open_collections[-1][3], levels)
        if len(open_collections) + levels > MAX_NESTING:
            raise ValueError(TOO_DEEP)
        if values > MAX_YAML_VALUES or characters > MAX_YAML_CHARS:
            raise ValueError(
                f"with its aliases written out, it passes the limit of {MAX_YAML_VALUES:,} values "
                f"or {MAX_YAML_CHARS:,} characters"
            )
