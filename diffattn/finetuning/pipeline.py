"""Fine-tuning from end to end: check, read the data, train, merge."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

from diffattn.core.interface import takes_recipe
from diffattn.devices.ranks import Ranks
from diffattn.errors import OutOfMemory, SettingsError
from diffattn.finetuning.checkpoints import Checkpoints
from diffattn.finetuning.inputs import log_inputs
from diffattn.finetuning.job import Job
from diffattn.finetuning.matching import Match
from diffattn.finetuning.planning import TrainingPlan, data_names, plan_training
from diffattn.finetuning.recipe import read_request
from diffattn.finetuning.result import FinetuneResult, read_result, score_result, write_result
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.runs.disk import system_scratch
from diffattn.runs.fingerprints import call_of
from diffattn.runs.output import Output
from diffattn.runs.state import ITSELF, step_of
from diffattn.runs.store import Run, Step
from diffattn.weights.loading import free_memory
from diffattn.weights.opening import open_model
from diffattn_settings.commands import Finetune

logger = logging.getLogger(__name__)


@takes_recipe(Finetune)
def finetune(options: Finetune) -> FinetuneResult:
    """Fine-tune a converted model, or a plain one as a control, and write the merged result.

    The same call again goes on where the last one stopped.
    """
    request = read_request(options.recipe, options.settings)
    if options.resume and options.overwrite:
        raise SettingsError("--resume never starts a run again, and --overwrite may. Give one of them.")
    match = None if options.match is None else Match.read(options.match)
    start = open_model(options.model, options.revision, options.base, download=not options.dry_run)
    output = Output.at(options.output, options.overwrite, start.folders, "finetune")
    if options.dry_run:
        with system_scratch() as scratch:
            job = _read(plan_training(start, options, request, {}, match), Ranks(), scratch)
        return FinetuneResult(output.path, asdict(job.recipe), job.inputs.reports, job.memory.peak)

    def plan(run: Run) -> tuple[Job, list[Step]]:
        job = _read(plan_training(start, options, request, run.defaults(), match), run.ranks, run.scratch)
        return job, [run.ranks.first(lambda: job.step(ITSELF, run, start))]

    call = call_of(request.recipe.outcome_settings(), start.name, *data_names(options))
    ranks = Ranks.join()
    with Run.locked(output, ranks, call, options.resume) as run:
        destination = ranks.first(lambda: prepare_push(options, start))
        job, (step,) = run.plan(plan, [start])
        with run.doing([step], [start]) as run:
            train_step(run, step, replace(job, inputs=job.inputs.unscored()) if run.data_was_reread else job)
            result = read_result(job, run, step)
    return replace(result, commit_url=ranks.first(lambda: finish_push(output.path, destination)))


def _read(training: TrainingPlan, ranks: Ranks, scratch: Path) -> Job:
    inputs = ranks.first(lambda: training.read_data(scratch))
    log_inputs(inputs, training.recipe)
    job = training.job(inputs)
    job.announce()
    return job


def train_step(run: Run, step: Step, job: Job, label: str = "") -> None:
    """Train from the latest checkpoint, write the merged model and score it, as far as that is not done.

    All ranks call this.
    """
    if not run.is_done(step):
        if label:
            logger.info("Training %s.", label)
        recipe, hardware = job.recipe, job.hardware
        start = run.ranks.first(lambda: job.start.fingerprint)
        sharding = hardware.sharding and [hardware.sharding, hardware.ranks]  # its optimizer state loads only as saved
        folder = run.keep_progress(step, {"model": start, "sharding": sharding})
        base = {"base": job.base_name, "revision": job.start.origin.commit, "start": start}
        checkpoints = Checkpoints(folder, base | {"recipe": recipe.outcome_settings()})
        run.ranks.first(lambda: checkpoints.prune(recipe.keep_checkpoints))
        if run.ranks.first(lambda: recipe.max_steps not in map(step_of, checkpoints.whole())):
            job = _train_within_memory(job, checkpoints, run)
        run.ranks.first(lambda: write_result(job, checkpoints.whole()[-1], run, step))
    score_result(job, run, step)


def _train_within_memory(job: Job, checkpoints: Checkpoints, run: Run) -> Job:
    """Step down after running out of memory, and give the job as it ran.

    Several ranks must start again for that, since the others are waiting inside the step that one has left.
    """
    # Imported late: `Trainer` takes seconds to import, and most users of the package never need it.
    from diffattn.finetuning.training import train

    too_much = run.ranks.first(lambda: run.too_much(job.hardware.memory))
    job = job.below(too_much)
    while True:
        try:
            train(job, checkpoints)
            free_memory()
            return job
        except OutOfMemory as error:
            too_much = min(too_much, job.memory.peak)  # with few layers, recomputing may raise the estimate
            leaner = job.below(too_much)
            if leaner.recipe == job.recipe:
                raise
            run.note_too_much(job.hardware.memory, too_much)
            if run.ranks.count > 1:
                raise OutOfMemory(f"Out of memory. Run the same command again, and it takes {leaner.pace}.") from error
            logger.warning("Out of memory with %s. Going on with %s.", job.pace, leaner.pace)
        job = leaner
        free_memory()
