"""Fine-tuning from end to end: check, read the data, train, merge."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from diffattn.checkpoint.loading import free_memory
from diffattn.checkpoint.model import open_checkpoint
from diffattn.checkpoint.output import Output, system_scratch
from diffattn.checkpoint.ownership import step_of
from diffattn.checkpoint.run_state import as_asked
from diffattn.errors import CheckpointError, OutputError, SettingsError
from diffattn.finetune.effects import Effects
from diffattn.finetune.hardware import Hardware, check_recipe_fits, complete, on_first_rank
from diffattn.finetune.inputs import Inputs, as_sources, log_inputs, prepare_inputs
from diffattn.finetune.job import Job, with_steps
from diffattn.finetune.matching import Match
from diffattn.finetune.recipe import read_request
from diffattn.finetune.result import FinetuneResult, is_result_of, read_result, write_result
from diffattn.finetune.run_folder import RunFolder
from diffattn.finetune.sizing import disk_needed
from diffattn.hub_configs.upload import finish_push, prepare_push

PathLike = str | os.PathLike[str]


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
        match: An earlier output of `finetune`. LoRA ranks are chosen to train as many parameters as it did; with the
            second-map recipe, the projections that have a twin in it are trained.
        revision: A branch, tag or commit of a Hub repo.
        resume: Go on from the latest checkpoint in `output`, if there is one.
        dry_run: Read and tokenize the data, and write nothing.
        push_to_hub: Upload the result to this repo, written as `owner/name` or `owner/name@branch`.
        private: Create that repo private.
        overwrite: Start again. An earlier output of diffattn is replaced once the new one is whole.
        **settings: Any setting of the recipe, such as `max_steps`, `seq_len`, `lr`, `batch_size`, `lora_rank`, `seed`.
    """
    sources = as_sources(data)
    held_out = None if eval_data is None else os.fspath(eval_data)
    request = read_request(recipe, settings)
    if resume and overwrite:
        raise SettingsError("--resume goes on with a run and --overwrite starts it again. Give one of them.")
    matched = None if match is None else Match.read(match)
    checkpoint = open_checkpoint(model, revision, download=not dry_run)
    check_recipe_fits(request.recipe, checkpoint, matched)
    if checkpoint.tokenizer is None:
        raise CheckpointError(f"{checkpoint.name} has no tokenizer files. Copy them from its source.")
    _ = checkpoint.record  # a damaged one is refused now, and not after the training
    target = Output.at(output)
    home = RunFolder(target, how_to_go_on="rerun with --resume" + " in place of --overwrite" * overwrite)
    asked = as_asked(request.recipe.outcome_settings(), checkpoint.name, sources, held_out)
    may_write = overwrite or (resume and home.any_exists())
    target.check(may_write, [checkpoint.location.folder], home.command)
    runs, begun = home.own_runs(), home.begun(asked) if resume else None
    effects = Effects(request, resumed=begun is not None)
    effects.check_model(checkpoint, matched=bool(matched), has_data=bool(sources), has_eval_data=bool(held_out))
    hardware = Hardware.detect()
    chosen = request.recipe.or_saved(begun.defaults() if begun else {})
    chosen = complete(chosen, checkpoint, hardware, generated=not sources)

    def prepare(folder: Path) -> Inputs:
        inputs = prepare_inputs(sources, held_out, checkpoint, chosen, folder, bool(begun and begun.is_format_1))
        effects.check_data(inputs)
        log_inputs(inputs, chosen)
        return inputs

    if dry_run:
        with system_scratch() as scratch:
            inputs = prepare(scratch)
            return FinetuneResult(target.path, asdict(with_steps(chosen, inputs)), inputs.reports)

    arguments = start_processes(chosen, hardware, home)
    destination = on_first_rank(lambda: prepare_push(push_to_hub, private, checkpoint))
    with ExitStack() as lock:

        def begin() -> Inputs:
            lock.enter_context(target.locked())
            target.check(may_write, command=home.command)
            if runs != home.own_runs():
                raise OutputError(f"{target.path} changed while this command was starting. Run it again.")
            return prepare(target.scratch())

        inputs = on_first_rank(begin)
        job = Job(checkpoint, with_steps(chosen, inputs), hardware, inputs, matched, asked)
        run_job(job, arguments, home, begun)
        result = on_first_rank(lambda: read_result(job, target.path))
    return replace(result, commit_url=on_first_rank(lambda: finish_push(target.path, destination)))


def start_processes(recipe: Any, hardware: Hardware, home: RunFolder) -> Any:
    """Join the other ranks, if there are any. Returns the `TrainingArguments` for `run_job`."""
    # Imported late: `Trainer` takes seconds to import, and most users of the package never need it.
    from diffattn.finetune.training import training_arguments

    return training_arguments(recipe, hardware, home)


def run_job(job: Job, arguments: Any, home: RunFolder, begun: RunFolder | None) -> None:
    """Go on with `begun`, or start a run in `home`. All ranks call this, and the first holds the lock."""
    from diffattn.finetune.training import train

    with ExitStack() as running:

        def begin() -> tuple[RunFolder, bool]:
            identity = job.identity(format_1=bool(begun and begun.is_format_1))
            if begun:
                begun.require_same(identity)
            else:
                home.output.require_space(disk_needed(job.start, job.recipe, job.match))
            run = running.enter_context(home.running(identity, begun))
            running.callback(run.discard_if_unused)
            finished = is_result_of(job, run.output.path, identity["model"])
            run.prune(None if finished else job.recipe.keep_checkpoints)
            return run, finished

        run, finished = on_first_rank(begin)
        if not finished:
            if job.recipe.max_steps not in map(step_of, run.checkpoints()):  # else only the merge is left to do
                train(job, arguments, run)
                free_memory()
            on_first_rank(lambda: write_result(job, run))
        on_first_rank(running.close)
