"""Rewrites the lists of flags, settings and families from their declarations: make reference"""

import re
from collections import defaultdict
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer

from diffattn.conversion.inspection import support_table
from diffattn.serving.vllm_support import SERVED, WRAPPERS
from diffattn_cli.app import app
from diffattn_settings import commands
from diffattn_settings.declaring import settings_of
from diffattn_settings.recipe import RecipeSettings

PAGES = [Path(__file__).with_name(name) for name in ("reference.md", "models.md", "export.md")]
GENERATED = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
RECIPE = {setting.name: setting for setting in fields(RecipeSettings)}

# A group comes before those that inherit from it.
GROUPS = {
    "revision": commands.ReadsModel,
    "adapter": commands.TakesAdapters,
    "conversion": commands.Converting,
    "reading": commands.ReadsRows,
    "training": commands.Training,
    "evaluation": commands.Measuring,
    "output": commands.WritesModel,
    "experiment": commands.Comparing,
}


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _in_code(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _is_short(default: Any) -> bool:
    return isinstance(default, str | int | float) and len(str(default)) < 30


def _entry(parameter: Any, setting: Field | None) -> str:
    """A flag as Typer has it, with the words of its declaration, in which code is still marked."""
    words = setting.metadata["help"] if setting else parameter.help
    if not parameter.opts[0].startswith("--"):
        return f"- `{parameter.metavar or parameter.name.upper()}`: {words}\n"
    flags = _in_code(parameter.opts + parameter.secondary_opts)
    if parameter.required:
        flags += " (required)"
    elif parameter.default is True:
        flags += " (on by default)"
    elif parameter.default is not False and _is_short(parameter.default):
        flags += f" (default `{parameter.default}`)"
    return f"- {flags}: {words}\n"


def _group_of(parameter: Any, declared: Any, setting: Field | None) -> str | None:
    """The group from which a command inherits a flag, unless the command declares the flag itself."""
    if setting is None:
        return {"settings": "training", "file": "experiment"}.get(parameter.name)
    for name, group in GROUPS.items():
        if issubclass(declared, group) and setting in fields(group):
            return name
    return None


def _commands() -> str:
    """A section for each command, and then one for each group of flags that several of them share."""
    program: Any = typer.main.get_command(app)
    sections = []
    shared: dict[str, dict[str, str]] = {group: {} for group in GROUPS}
    for name, command in program.commands.items():
        declared = getattr(commands, name.title(), None)
        settings = {setting.name: setting for setting in settings_of(declared)} if declared else {}
        entries = ""
        groups = set()
        for parameter in command.params:
            setting = settings.get(parameter.name)
            if setting is None and parameter.name in RECIPE:
                continue
            group = _group_of(parameter, declared, setting)
            if group:
                groups.add(group)
                shared[group][parameter.name] = _entry(parameter, setting)
            else:
                entries += _entry(parameter, setting)
        if groups:
            links = ", ".join(f"[{group}](#{group}-flags)" for group in GROUPS if group in groups)
            entries += f"- Shared flags: {links}.\n"
        sections.append(f"### {name}\n\n{command.help}\n\n{entries}".strip())

    recipe_flags = ["--" + name.replace("_", "-") for name, setting in RECIPE.items() if setting.metadata.get("flag")]
    shared["training"]["recipe"] = f"- {_in_code(recipe_flags)}: See the [recipe settings](#recipe-settings).\n"
    sections.append("## Shared flags")
    for group, flags in shared.items():
        sections.append(f"### {group.title()} flags\n\n{''.join(flags.values())}".strip())
    return "\n\n".join(sections) + "\n"


def _settings(may_change: bool) -> str:
    rows = []
    for name, setting in RECIPE.items():
        if setting.metadata.get("may_change", False) != may_change:
            continue
        words = setting.metadata["help"]
        if get_origin(setting.type) is Literal:
            words += f" The choices are {_in_code(list(get_args(setting.type)))}."
        default = f"`{setting.default}`" if _is_short(setting.default) else ""
        if isinstance(setting.default, bool):
            default = "on" if setting.default else "off"
        rows.append([f"`{name}`", default, words])
    return _table(["setting", "default", "meaning"], rows)


def _families() -> str:
    """One row for all the families that can do the same things."""
    header, *families = (row[:-1] for row in support_table())  # the last column depends on what is installed
    alike = defaultdict(list)
    for name, *abilities in families:
        alike[tuple(abilities)].append(name)
    return _table(header, [[_in_code(names), *abilities] for abilities, names in alike.items()])


def updated(page: str) -> str:
    parts = {
        "families": _families(),
        "vllm": f"{_in_code(SERVED)}, and any of those in {_in_code(WRAPPERS)} except with experts.\n",
        "commands": _commands(),
        "settings": _settings(may_change=False),
        "changeable settings": _settings(may_change=True),
    }
    return GENERATED.sub(lambda found: f"{found[1]}\n{parts[found[2]]}\n{found[3]}", page)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(updated(page.read_text("utf-8")), "utf-8")
