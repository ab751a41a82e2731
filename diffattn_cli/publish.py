"""`retrofit` and `push`."""

from typing import Annotated

import typer

from diffattn_cli import convert, evaluate, finetune
from diffattn_cli.console import Model, Output, Overwrite, Private, PushToHub, Revision, library, say_pushed


def retrofit(
    source: convert.Source,
    output: Output,
    control: Annotated[bool, typer.Option("--control", help="Also train the source in the same way.")] = False,
    variant: convert.Variant = "split",
    layers: convert.Layers = None,
    lambda_init: convert.LambdaInit = None,
    revision: Revision = None,
    verify: convert.Verify = True,
    data: finetune.Data = None,
    eval_data: finetune.EvalData = None,
    recipe: Annotated[
        str | None, typer.Option(help="As for finetune. By default lora, or qlora if the GPU is small.")
    ] = None,
    max_steps: finetune.MaxSteps = None,
    seq_len: finetune.SeqLen = None,
    lr: finetune.Rate = None,
    batch_size: finetune.BatchSize = None,
    micro_batch_size: finetune.MicroBatchSize = None,
    lora_rank: finetune.LoraRank = None,
    kl_weight: finetune.KlWeight = None,
    distractors: finetune.Distractors = None,
    prompt: finetune.Prompt = None,
    seed: finetune.Seed = None,
    settings: finetune.Settings = None,
    tasks: evaluate.Tasks = None,
    text: evaluate.Text = None,
    qa: evaluate.Questions = None,
    lengths: evaluate.Lengths = None,
    samples: evaluate.Samples = None,
    ablation: evaluate.Ablation = True,
    push_to_hub: PushToHub = None,
    private: Private = False,
    overwrite: Overwrite = False,
) -> None:
    """Convert, fine-tune, evaluate and report. Run it again to go on after an interruption."""
    options = dict(locals())  # the function takes the same arguments
    with library() as diffattn:
        result = diffattn.retrofit(**finetune.with_settings(options))
    for run in filter(None, (result.model, result.control)):
        finetune.show_training(run)
    evaluate.show_evaluation(result.evaluation)
    say_pushed(result.commit_url)


def push(
    model: Model,
    repo: Annotated[str, typer.Argument(metavar="REPO", help="The repo, as owner/name.")],
    private: Private = False,
    revision: Annotated[str | None, typer.Option(help="The branch to write. main by default.")] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Upload only the LoRA adapter.")] = False,
    base: Annotated[str | None, typer.Option(help="The Hub id of the model that the adapter was trained on.")] = None,
) -> None:
    """Upload a model to the Hugging Face Hub, in one commit."""
    with library() as diffattn:
        say_pushed(diffattn.push(model, repo, private=private, revision=revision, adapter=adapter, base=base))
