"""The two programs: `diffattn`, and `convert-to-diff`, which is `diffattn convert`."""

from importlib import metadata
from typing import Annotated

import typer

from diffattn_cli.convert import convert, export, inspect
from diffattn_cli.evaluate import evaluate
from diffattn_cli.finetune import finetune, preset
from diffattn_cli.publish import push, retrofit

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for command in (retrofit, convert, finetune, evaluate, export, push, inspect, preset):
    app.command()(command)

convert_app = typer.Typer(pretty_exceptions_enable=False)
convert_app.command(no_args_is_help=True)(convert)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"diffattn {metadata.version('diffattn')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Give a Hugging Face language model differential attention, without pretraining it again."""
