"""`evaluate`."""

from typing import Annotated, Any

import typer

from diffattn_cli.console import Overwrite, library, say

Tasks = Annotated[
    str | None, typer.Option(help="Some of perplexity,needles,qa,attention,outliers,quantization,icl. All by default.")
]
Text = Annotated[str | None, typer.Option(help="Plain text for perplexity. A short packaged text by default.")]
Questions = Annotated[str | None, typer.Option(help="SQuAD JSON or question rows. Generated questions by default.")]
Lengths = Annotated[str | None, typer.Option(help="Context lengths in tokens, as in 1024,4096.")]
Ablation = Annotated[bool, typer.Option(help="Also measure with the second map off.")]
Samples = Annotated[int | None, typer.Option(help="Examples in each cell of a task.")]


def evaluate(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Hub ids or folders of causal models.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for results.json and report.html.")],
    tasks: Tasks = None,
    text: Text = None,
    qa: Questions = None,
    lengths: Lengths = None,
    distractors: Annotated[str | None, typer.Option(help="Numbers of distractor passages for qa, as in 3,9.")] = None,
    samples: Samples = None,
    seed: Annotated[int, typer.Option(help="Seeds the examples.")] = 0,
    prompt: Annotated[
        str | None, typer.Option(help="The prompt for qa. By default the one used in fine-tuning.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Compare with this. The first by default.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="Sequences at once. It changes no result.")] = None,
    load_in_4bit: Annotated[bool, typer.Option("--load-in-4bit", help="Hold the weights in 4 bits.")] = False,
    ablation: Ablation = True,
    overwrite: Overwrite = False,
) -> None:
    """Put models side by side on identical examples. Run it again to go on after an interruption."""
    options = dict(locals())  # the function takes the same arguments
    with library() as diffattn:
        result = diffattn.evaluate(**options)
    show_evaluation(result)


def show_evaluation(result: Any) -> None:
    from diffattn.evaluate.results import comparison_rows, number

    results = result.results
    for comparison in results["comparisons"]:
        header = ["", comparison["against"], comparison["model"], "difference [interval]", "differ", ""]
        _say_columns([header, *comparison_rows(results, comparison)])
    if not results["comparisons"]:
        ((name, means),) = results["means"].items()
        measures = results["measures"]
        _say_columns([["", name], *([measures[k]["label"], number(v, measures[k]["style"])] for k, v in means.items())])
    say()
    for line in (*result.verdicts, *results["notes"]):
        say(line)
    say(f"Wrote {result.report}")


def _say_columns(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say()
    for row in rows:
        cells = (c.rjust(w) if 0 < i < 5 else c.ljust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True)))
        say("  ".join(cells).rstrip())
