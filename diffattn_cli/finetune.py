"""`finetune` and `preset`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from diffattn_cli.console import (
    Model,
    Output,
    Overwrite,
    Private,
    PushToHub,
    Revision,
    library,
    say,
    say_pushed,
    say_table,
)

Data = Annotated[
    list[str] | None,
    typer.Option(
        help="A file, folder or Hub data set, with an optional =WEIGHT. Repeat it to mix. "
        "Generated examples by default."
    ),
]
EvalData = Annotated[str | None, typer.Option(help="Held-out data. By default a part of --data.")]
RecipeName = Annotated[str, typer.Option(help="lora, qlora, second-map, attention, full, temperature, or a YAML file.")]
MaxSteps = Annotated[int | None, typer.Option(help="Optimizer steps. By default one pass over the data.")]
SeqLen = Annotated[int | None, typer.Option(help="Tokens in a sequence.")]
Rate = Annotated[float | None, typer.Option(help="The learning rate.")]
BatchSize = Annotated[int | None, typer.Option(help="Sequences in a step, on all devices together.")]
MicroBatchSize = Annotated[int | None, typer.Option(help="Sequences that a device takes at once.")]
LoraRank = Annotated[int | None, typer.Option(help="The rank of the adapters.")]
KlWeight = Annotated[float | None, typer.Option(help="The weight of a KL term to the starting model.")]
Distractors = Annotated[int | None, typer.Option(help="Hard passages to add to each question row.")]
Prompt = Annotated[str | None, typer.Option(help="The prompt for question rows, with {context} and {question}.")]
Seed = Annotated[int | None, typer.Option(help="Seeds the adapters and the order of the data.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any other setting of the recipe.")
]


def finetune(
    model: Model,
    output: Output,
    data: Data = None,
    eval_data: EvalData = None,
    recipe: RecipeName = "lora",
    max_steps: MaxSteps = None,
    seq_len: SeqLen = None,
    lr: Rate = None,
    batch_size: BatchSize = None,
    micro_batch_size: MicroBatchSize = None,
    lora_rank: LoraRank = None,
    kl_weight: KlWeight = None,
    distractors: Distractors = None,
    prompt: Prompt = None,
    seed: Seed = None,
    settings: Settings = None,
    match: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Train as many parameters as this earlier run, as its control.")
    ] = None,
    revision: Revision = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the latest checkpoint in OUTPUT.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the first examples, and write nothing.")] = False,
    push_to_hub: PushToHub = None,
    private: Private = False,
    overwrite: Overwrite = False,
) -> None:
    """Fine-tune a converted model, or a plain one as a control."""
    options = dict(locals())  # the function takes the same arguments
    with library() as diffattn:
        result = diffattn.finetune(**with_settings(options))
    if dry_run:
        _show_examples(result)
    else:
        show_training(result)


def with_settings(options: dict[str, Any]) -> dict[str, Any]:
    """The options with each `--set KEY=VALUE` as one more. A flag of its own wins."""
    from diffattn.finetune.recipe import SETTINGS

    options = dict(options)
    added = {}
    for setting in options.pop("settings") or []:
        key, equals, value = setting.partition("=")
        key = key.strip().replace("-", "_")
        if not equals or (key in options and key not in SETTINGS):
            raise typer.BadParameter(f"{setting!r} is not a recipe's setting as KEY=VALUE.", param_hint="--set")
        added[key] = value
    return options | {key: value for key, value in added.items() if options.get(key) is None}


def show_training(result: Any) -> None:
    rows = {"trained parameters": f"{result.trained_parameters:,}", "steps": str(result.recipe["max_steps"])}
    overlap = sum(report.overlap for report in result.data)
    if result.loss_after is not None:
        measured = f"as saved and in {result.loss_precision}" if result.loss_precision else "measured during training"
        rows["held-out loss"] = f"{result.loss_before:.4f} before, {result.loss_after:.4f} after, {measured}"
    if overlap and result.loss_after is not None and not result.loss_precision:  # a finished run of format 1
        rows["held-out loss"] += f", and too low: {overlap:,} of its examples overlap the training data"
    elif overlap:
        rows["not scored"] = f"{overlap:,} held-out examples that overlap the training data"
    if result.lambda_by_layer:
        rows["λ by layer"] = " ".join(f"{layer}:{value:.3f}" for layer, value in result.lambda_by_layer.items())
    say(f"Wrote {result.output}")
    say_table(rows)
    say_pushed(result.commit_url)


def _show_examples(result: Any) -> None:
    for report in result.data:
        for number, runs in enumerate(report.previews, 1):
            say(f"\n--- {report.source}, example {number} ---")
            say("".join(f"⟦{text}⟧" if supervised else text for text, supervised in runs))
    recipe = result.recipe
    say("\nSupervised tokens are in ⟦ ⟧.")
    say(f"Would train for {recipe['max_steps']} steps of {recipe['batch_size']} × {recipe['seq_len']} tokens.")


def preset(name: Annotated[str, typer.Argument(help="one-gpu, ddp, fsdp2, zero2, zero3 or multi-node.")]) -> None:
    """Print the path of a packaged config for `accelerate launch --config_file`."""
    package = find_spec("diffattn")
    folder = Path(str(package and package.origin)).parent / "finetune" / "presets"
    presets = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    if name not in presets:
        raise typer.BadParameter(f"Choose one of {', '.join(presets)}.", param_hint="NAME")
    print(presets[name])
