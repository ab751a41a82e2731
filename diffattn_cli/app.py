"""The two programs: `diffattn`, and `convert-to-diff`, which is `diffattn convert`."""

import runpy
from importlib import metadata
from typing import Annotated

import typer

from diffattn_cli.console import library, say_pushed
from diffattn_cli.convert import families, show_collapse, show_conversion, show_export, show_summary
from diffattn_cli.evaluate import show_evaluation, show_view
from diffattn_cli.experiments import show_pretraining, show_retrofit
from diffattn_cli.finetune import preset, show_training
from diffattn_cli.flags import command
from diffattn_settings import commands

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(command(commands.Retrofit, show_retrofit))
app.command()(command(commands.Convert, show_conversion))
app.command()(command(commands.Finetune, show_training))
app.command()(command(commands.Evaluate, show_evaluation))
app.command()(command(commands.Pretrain, show_pretraining))
app.command()(command(commands.View, show_view))
app.command()(command(commands.Export, show_export))
app.command()(command(commands.Collapse, show_collapse))
app.command()(command(commands.Push, say_pushed))
app.command()(command(commands.Inspect, show_summary))


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def serve(context: typer.Context) -> None:
    """Start Transformers' OpenAI-compatible server on a model. It takes the flags of `transformers serve`."""
    with library():
        runpy.run_module("diffattn.serving.server", {"ARGUMENTS": context.args}, run_name="__main__", alter_sys=True)


app.command()(families)
app.command()(preset)

convert_app = typer.Typer(pretty_exceptions_enable=False)
convert_app.command(no_args_is_help=True)(command(commands.Convert, show_conversion))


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
