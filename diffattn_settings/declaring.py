"""How a setting is declared: as a field of a dataclass, with its type, its default and its help text."""

from dataclasses import MISSING, Field, dataclass, field, fields
from inspect import get_annotations
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


def setting(default: Any, help: str, metavar: str | None = None, **traits: bool) -> Any:
    """`metavar` names the value in `--help`. The traits are all false by default:

    several: The flag or argument may be repeated.
    flag: A recipe's setting has a flag of its own, besides `--set`.
    on_in_cli: The command line has no flag for this switch, and always turns it on.
    no_flag: It is given only in Python or in a config file.
    may_be_empty: The command line lets this argument be left out.
    may_change: A recipe's setting leaves the trained weights as they are, so a resumed run may change it.
    """
    metadata = {"help": help, "metavar": metavar, **traits}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def required(help: str, metavar: str | None = None, **traits: bool) -> Any:
    """A setting without a default. On the command line it is an argument, unless it has the trait `flag`."""
    return setting(MISSING, help, metavar, **traits)


@dataclass_transform(field_specifiers=(required,), frozen_default=True)
def declared(cls: type[T]) -> type[T]:
    return dataclass(frozen=True)(cls)


def settings_of(cls: Any) -> list[Field]:
    """In the order in which to show them: the class's own first, and then those of each base."""
    order = [name for base in cls.__mro__ for name in get_annotations(base)]
    settings = [found for found in fields(cls) if found.metadata]
    return sorted(settings, key=lambda found: order.index(found.name))


def values_of(options: Any, group: Any) -> dict[str, Any]:
    """The values that `options` has for the settings of `group`, which is one of its bases."""
    return {found.name: getattr(options, found.name) for found in fields(group)}
