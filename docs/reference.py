"""Rewrites the tables of flags and settings and that of the families from their declarations: make reference"""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer

from diffattn.conversion.support import support_table
from diffattn_cli.app import app
from diffattn_settings import commands
from diffattn_settings.declaring import settings_of
from diffattn_settings.recipe import RecipeSettings

PAGES = [Path(__file__).with_name(name) for name in ("reference.md", "models.md")]
GENERATED = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
RECIPE = {found.name: found for found in fields(RecipeSettings)}


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _default(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"`{value}`" if isinstance(value, str | int | float) and len(str(value)) < 30 else ""


def _command(name: str, command: Any) -> str:
    """Each flag as Typer has it, with the words of its declaration, in which code is still marked."""
    declared = settings_of(getattr(commands, name.title())) if hasattr(commands, name.title()) else []
    words, rows, of_recipe = {found.name: found.metadata["help"] for found in declared}, [], []
    for parameter in command.params:
        flag = " ".join(parameter.secondary_opts or parameter.opts)
        if parameter.name in RECIPE and parameter.name not in words:
            of_recipe.append(f"`{flag}`")
        elif parameter.secondary_opts:
            rows.append([f"`{parameter.opts[0]}`, `{flag}`", "on", words[parameter.name]])
        else:
            shown = flag if flag.startswith("--") else parameter.metavar or flag.upper()
            default = "required" if parameter.required else _default(parameter.default)
            rows.append([f"`{shown}`", default, words.get(parameter.name, parameter.help)])
    more = f"\nThese [recipe settings](#recipe-settings) have flags too: {', '.join(of_recipe)}.\n" if of_recipe else ""
    table = "\n" + _table(["argument", "default", "meaning"], rows) if rows else ""
    return f"### {name}\n\n{command.help}\n{table}{more}"


def _settings(may_change: bool) -> str:
    rows = []
    for name, found in RECIPE.items():
        choices = ", ".join(f"`{choice}`" for choice in get_args(found.type) if get_origin(found.type) is Literal)
        words = found.metadata["help"] + (f" The choices are {choices}." if choices else "")
        if found.metadata.get("may_change", False) == may_change:
            rows.append([f"`{name}`", _default(found.default), words])
    return _table(["setting", "default", "meaning"], rows)


def updated(page: str) -> str:
    program: Any = typer.main.get_command(app)
    header, *families = (row[:-1] for row in support_table())  # the last column depends on what is installed
    parts = {
        "families": _table(header, [[f"`{name}`", *rest] for name, *rest in families]),
        "commands": "\n".join(_command(name, command) for name, command in program.commands.items()),
        "settings": _settings(may_change=False),
        "changeable settings": _settings(may_change=True),
    }
    return GENERATED.sub(lambda found: f"{found[1]}\n{parts[found[2]]}\n{found[3]}", page)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(updated(page.read_text("utf-8")), "utf-8")
