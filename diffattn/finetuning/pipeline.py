"""Fine-tuning from end to end: check, read the data, train, merge."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace

from diffattn.core.interface import takes_recipe
from diffattn.devices.ranks import Ranks
from diffattn.errors import OutputError, SettingsError
from diffattn.finetuning.inputs import Inputs, log_inputs
from diffattn.finetuning.job import Job
from diffattn.finetuning.matching import Match
from diffattn.finetuning.planning import data_names, plan_training
from diffattn.finetuning.recipe import read_request
from diffattn.finetuning.result import FinetuneResult, is_result_of, read_result, write_result
from diffattn.finetuning.run_folder import RunFolder
from diffattn.finetuning.sizing import disk_needed
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.runs.output import Output, system_scratch
from diffattn.runs.ownership import holds_result, step_of
from diffattn.runs.store import as_asked
from diffattn.weights.loading import free_memory
from diffattn.weights.opening import open_model
from diffattn_settings.commands import Finetune

logger = logging.getLogger(__name__)


@takes_recipe(Finetune)
def finetune(options: Finetune) -> FinetuneResult:
    """Fine-tune a converted model, or a plain one as a control, and write the merged result."""
    request = read_request(options.recipe, options.settings)
    if options.resume and options.overwrite:
        raise SettingsError("--resume goes on with a run and --overwrite starts it again. Give one of them.")
    match = None if options.match is None else Match.read(options.match)
    start = open_model(options.model, options.revision, download=not options.dry_run)
    target = Output.at(options.output)
    home = RunFolder(target, how_to_go_on="rerun with --resume" + " in place of --overwrite" * options.overwrite)
    may_write = options.overwrite or (options.resume and home.any_exists())
    target.check(may_write, start.folders, home.command)
    asked = as_asked(request.recipe.outcome_settings(), start.name, *data_names(options))
    runs, begun = home.own_runs(), home.begun(asked) if options.resume else None
    plan = plan_training(start, options, request, begun, match)
    if options.dry_run:
        with system_scratch() as scratch:
            log_inputs(inputs := plan.read_data(scratch), plan.recipe)
            (job := plan.job(inputs)).announce_memory()
            return FinetuneResult(target.path, asdict(job.recipe), inputs.reports, estimated_memory=job.memory.peak)

    def read_data() -> Inputs:
        target.check(may_write, command=home.command)
        if runs != home.own_runs():
            raise OutputError(f"{target.path} changed while this command was starting. Run it again.")
        log_inputs(inputs := plan.read_data(target.scratch()), plan.recipe)
        return inputs

    ranks = Ranks.join()
    destination = ranks.first(lambda: prepare_push(options, start))
    with ranks.first_enters(target.locked):
        job = replace(plan.job(ranks.first(read_data)), asked=asked)
        job.announce_memory()
        run_training(job, home, begun, ranks)
        result = read_result(job, target.path)
    return replace(result, commit_url=ranks.first(lambda: finish_push(target.path, destination)))


def run_training(job: Job, home: RunFolder, begun: RunFolder | None, ranks: Ranks) -> None:
    """Go on with `begun`, or start a run in `home`. All ranks call this, and the first holds the lock."""
    # Imported late: `Trainer` takes seconds to import, and most users of the package never need it.
    from diffattn.finetuning.training import train

    @contextmanager
    def running() -> Iterator[tuple[RunFolder, bool, bool]]:
        identity = job.identity(format_1=bool(begun and begun.is_format_1))
        if begun:
            begun.require_same(identity)
        else:
            home.output.require_space(disk_needed(job.start, job.recipe, job.hardware, job.match))
        with home.running(identity, begun) as run, ExitStack() as cleanup:
            cleanup.callback(run.discard_if_unused)
            finished = is_result_of(job, run.output.path, identity["model"])
            run.prune(None if finished else job.recipe.keep_checkpoints)
            yield run, finished or job.recipe.max_steps in map(step_of, run.checkpoints()), finished

    with ranks.first_enters(running) as (run, is_trained, is_written):
        if run.earlier_data and not job.inputs.has_eval_data:  # the model may have seen what is held out now
            job = replace(job, inputs=replace(job.inputs, held_out=[], scored=0))
        if not is_trained:
            train(job, run)
            free_memory()
        if not is_written:
            ranks.first(lambda: write_result(job, run))


def train_stage(job: Job, stage: Output, ranks: Ranks, may_replace: bool = False, label: str = "") -> None:
    """Train one model of a longer command, unless that is done already."""
    home = RunFolder(stage, how_to_go_on="run the same command again")

    def find_begun() -> RunFolder | None:
        logger.info("Training the %s.", label or stage.path.name)
        stage.check(overwrite=True)
        begun = home.begun(job.call())
        if not (begun or may_replace) and holds_result(stage.path):
            raise OutputError(f"{stage.path} holds a model that this run did not train. Move it away.")
        if may_replace and begun and begun.saved()["settings"]["trains"] == "lora":
            logger.warning("%s was trained with another recipe than the retrofit, so it is trained again.", stage.path)
            return None
        return begun

    with ranks.first_enters(stage.locked):
        if not ranks.first(lambda: is_result_of(job, stage.path)):
            run_training(job, home, ranks.first(find_begun), ranks)
