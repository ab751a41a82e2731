"""What `finetune` prints, and the `preset` command."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from diffattn_cli.console import say, say_pushed, say_table


def show_training(result: Any, dry_run: bool = False) -> None:
    if dry_run:
        show_examples(result)
        show_estimate(result.estimate)
        return
    rows = {"trained parameters": f"{result.trained_parameters:,}", "steps": str(result.recipe["max_steps"])}
    overlap = sum(report.overlap for report in result.data)
    if result.loss_after is not None:
        losses = f"{result.loss_before:.4f} before, {result.loss_after:.4f} after"
        rows["held-out loss"] = f"{losses}, as saved and in {result.loss_precision}"
    if overlap:
        rows["not scored"] = f"{overlap:,} held-out examples that overlap the training data"
    if result.lambda_by_layer:
        rows["λ by layer"] = " ".join(f"{layer}:{value:.3f}" for layer, value in result.lambda_by_layer.items())
    say(f"Wrote {result.output}")
    say_table(rows)
    say_pushed(result.commit_url)


def show_estimate(estimate: Any) -> None:
    from diffattn.runs.disk import format_bytes

    if estimate is None:
        say("For the time that it would take on a GPU, add --card, as in --card H100x8.")
        return

    def time_of(gpu_hours: float | None) -> str:
        if gpu_hours is None:
            return "a time that depends on the data"
        return f"{gpu_hours:,.{0 if gpu_hours >= 10 else 2}f} GPU-hours, or {gpu_hours / estimate.gpus:,.2f} hours"

    memory = f"{format_bytes(estimate.training_memory)} of {format_bytes(estimate.memory)} on each"
    say(f"\nOn {estimate.card}, by an estimate that no GPU has checked:")
    rows = {
        "training": f"{time_of(estimate.training_gpu_hours)}, with {memory}",
        "scoring": f"{time_of(estimate.scoring_gpu_hours)}, with {format_bytes(estimate.scoring_memory)} of weights",
        "disk": f"up to {format_bytes(estimate.disk)}",
    }
    say_table(rows)
    say(f"It assumes {'; '.join(estimate.assumptions)}.")


def show_examples(result: Any) -> None:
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
    folder = Path(str(package and package.origin)).parent / "finetuning" / "presets"
    presets = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    if name not in presets:
        raise typer.BadParameter(f"Choose one of {', '.join(presets)}.", param_hint="NAME")
    print(presets[name])
