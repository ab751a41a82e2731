"""Fine-tuning from end to end: check, read the data, train, merge."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from accelerate import PartialState

from diffattn.checkpoint.json_files import read_object
from diffattn.checkpoint.loading import free_memory
from diffattn.checkpoint.location import ADAPTER_CONFIG_FILE, ADAPTER_FOLDER, ADAPTER_WEIGHTS, CONFIG_FILE
from diffattn.checkpoint.model import Checkpoint, open_checkpoint
from diffattn.checkpoint.output import Output, read_record
from diffattn.checkpoint.tensors import total_bytes
from diffattn.checkpoint.training_log import LOG_FILE, lambda_by_layer
from diffattn.data.corpus import DataReport
from diffattn.errors import CheckpointError, SettingsError, TrainingError
from diffattn.finetune.hardware import Hardware, check_recipe_fits, complete, on_first_rank
from diffattn.finetune.inputs import GENERATED, Inputs, as_sources, log_inputs, prepare_inputs
from diffattn.finetune.merging import merged_tensors, trained_tensors
from diffattn.finetune.recipe import load_recipe
from diffattn.finetune.run_folder import RunFolder, step_of
from diffattn.finetune.sizing import disk_needed
from diffattn.hub_configs.folder import new_record, write_model
from diffattn.hub_configs.upload import finish_push, prepare_push

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class FinetuneResult:
    output: Path
    recipe: dict[str, Any]  # every setting, as used
    data: list[DataReport]
    # The rest is empty after a dry run.
    trained_parameters: int | None = None
    loss_before: float | None = None  # held-out, per supervised token
    loss_after: float | None = None
    lambda_by_layer: dict[int, float] = field(default_factory=dict)
    commit_url: str | None = None


def finetune(
    model: PathLike,
    output: PathLike,
    *,
    data: PathLike | Sequence[PathLike] | None = None,
    eval_data: PathLike | None = None,
    recipe: PathLike = "lora",
    match: PathLike | None = None,
    revision: str | None = None,
    resume: bool = False,
    dry_run: bool = False,
    push_to_hub: str | None = None,
    private: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> FinetuneResult:
    """Fine-tune a converted model, or a plain one as a control, and write the merged result.

    Args:
        model: A Hub id or a folder.
        output: The folder to write: a loadable model, with `adapter/` and `checkpoints/` inside.
        data: Files, folders or Hub data sets, each with an optional `=WEIGHT`. Generated examples by default.
        eval_data: Held-out data. By default a part of `data`.
        recipe: The name of a packaged recipe, or a YAML file.
        match: An earlier output of `finetune`. LoRA ranks are chosen to train as many parameters as it did.
        revision: A branch, tag or commit of a Hub repo.
        resume: Go on from the latest checkpoint in `output`, if there is one.
        dry_run: Read and tokenize the data, and write nothing.
        push_to_hub: Upload the result to this repo, written as `owner/name` or `owner/name@branch`.
        private: Create that repo private.
        overwrite: Replace an earlier output of diffattn.
        **settings: Any setting of the recipe, such as `max_steps`, `seq_len`, `lr`, `batch_size`, `lora_rank`, `seed`.
    """
    sources = as_sources(data)
    held_out = None if eval_data is None else os.fspath(eval_data)
    chosen = load_recipe(recipe, settings)
    if resume and overwrite:
        raise SettingsError("--resume goes on with a run and --overwrite starts it again. Give one of them.")
    if match is not None and (chosen.trains != "lora" or settings.get("lora_rank") is not None):
        raise SettingsError("--match chooses LoRA ranks, so it needs the lora or qlora recipe and no --lora-rank.")
    budget = None if match is None else _trained_parameters_of(match)
    checkpoint = open_checkpoint(model, revision, download=not dry_run)
    check_recipe_fits(chosen, checkpoint)
    if checkpoint.tokenizer is None:
        raise CheckpointError(f"{checkpoint.name} has no tokenizer files. Copy them from its source.")
    target = Output.at(output)
    run = RunFolder(target)
    target.check(overwrite or (resume and run.exists()), [checkpoint.location.folder])
    if resume and run.exists():
        chosen = chosen.or_saved_lr(run.saved_settings())
    hardware = Hardware.detect()
    chosen = complete(chosen, checkpoint, hardware, generated=not sources)

    if dry_run:
        with tempfile.TemporaryDirectory() as scratch:
            inputs = prepare_inputs(sources, held_out, checkpoint.tokenizer, chosen, Path(scratch))
            log_inputs(inputs, chosen)
            return FinetuneResult(target.path, asdict(_with_steps(chosen, inputs)), inputs.reports)

    # Imported late: `Trainer` takes seconds to import, and most users of the package never need it.
    from diffattn.finetune.training import train, training_arguments

    arguments = training_arguments(chosen, hardware, run)
    destination = on_first_rank(lambda: prepare_push(push_to_hub, private, checkpoint))
    with ExitStack() as cleanup:

        def begin() -> Inputs:
            cleanup.enter_context(target.locked())
            target.check(overwrite or (resume and run.exists()))
            inputs = prepare_inputs(sources, held_out, checkpoint.tokenizer, chosen, target.scratch())
            log_inputs(inputs, chosen)
            identity = _identity(checkpoint, _with_steps(chosen, inputs), inputs, budget, hardware)
            if resume and run.exists():
                run.resume(identity)
            else:
                target.require_space(disk_needed(checkpoint, chosen, budget))
                run.start(identity)
            cleanup.callback(run.discard_if_unused)
            return inputs

        inputs = on_first_rank(begin)
        final = _with_steps(chosen, inputs)
        if final.max_steps not in map(step_of, run.checkpoints()):  # else only the merge is left to do
            train(checkpoint, final, arguments, inputs, run, budget)
            free_memory()
        result = on_first_rank(lambda: _write_result(checkpoint, final, hardware, inputs, run))
    return replace(result, commit_url=on_first_rank(lambda: finish_push(target.path, destination)))


def _with_steps(recipe: Any, inputs: Inputs) -> Any:
    steps = math.ceil(recipe.epochs * sum(map(len, inputs.train)) / recipe.batch_size)
    return replace(recipe, max_steps=recipe.max_steps or steps)


def _trained_parameters_of(model: PathLike) -> int:
    runs = [step for step in open_checkpoint(model).record.get("steps", []) if step["command"] == "finetune"]
    if not runs:
        raise SettingsError(f"--match needs an output of `diffattn finetune`, and {os.fspath(model)} is none.")
    return runs[-1]["trained_parameters"]


def _identity(
    checkpoint: Checkpoint, recipe: Any, inputs: Inputs, budget: int | None, hardware: Hardware
) -> dict[str, Any]:
    return {
        "settings": recipe.outcome_settings(),
        "model": checkpoint.fingerprint(),
        "data": [report.fingerprint for report in inputs.reports],
        "data weights": inputs.weights,
        "--match": budget,
        # Sharded optimizer state loads only as it was saved.
        "sharding": hardware.sharding and [hardware.sharding, hardware.ranks],
    }


def _write_result(start: Checkpoint, recipe: Any, hardware: Hardware, inputs: Inputs, run: RunFolder) -> FinetuneResult:
    saved = run.checkpoints()[-1]
    history = read_object(saved / "trainer_state.json")["log_history"]
    losses = [entry["eval_loss"] for entry in history if "eval_loss" in entry] or [None]
    if losses[-1] is not None and not math.isfinite(losses[-1]):
        raise TrainingError("The last step left the held-out loss not finite. Start again with a lower --lr.")
    trained = trained_tensors(saved, recipe)
    details = {
        "steps": recipe.max_steps,
        "start": start.fingerprint(),
        "trained_parameters": sum(math.prod(t.shape) for n, t in trained.items() if not n.endswith(".norm_blend")),
        "loss_before": losses[0],
        "loss_after": losses[-1],
        "recipe": asdict(recipe),
        "processes": PartialState().num_processes,
        "sharding": hardware.sharding,
        "data": [
            {key: getattr(report, key) for key in ("fingerprint", "rows", "examples", "tokens")}
            for report in inputs.reports
        ],
        "data_weights": inputs.weights,
        "generated_data": inputs.reports[0].source == GENERATED,
    }
    record = new_record(start, "finetune", details)
    output, lambdas = run.output.path, lambda_by_layer(history[-1])
    result = FinetuneResult(
        output, asdict(recipe), inputs.reports, details["trained_parameters"], losses[0], losses[-1], lambdas
    )
    if (output / CONFIG_FILE).exists() and read_record(output).get("steps") == record["steps"]:
        return result  # a finished run was resumed
    tensors = merged_tensors(start, trained, recipe)
    run.output.require_space(total_bytes(tensors))
    with run.output.staged(record, keep_run=True) as folder:
        write_model(folder, start, start.raw_config, tensors, record)
        (folder / LOG_FILE).write_text("".join(json.dumps(entry) + "\n" for entry in history), encoding="utf-8")
        if recipe.trains == "lora":
            (folder / ADAPTER_FOLDER).mkdir()
            for name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS):
                shutil.copyfile(saved / name, folder / ADAPTER_FOLDER / name)
    return result
