"""Does the step of one training: trains from its latest checkpoint, merges the model and scores it."""

import logging
import math

from diffattn.errors import OutOfMemory
from diffattn.finetuning.checkpoints import Checkpoints
from diffattn.finetuning.job import Job
from diffattn.finetuning.result import score_result, write_result
from diffattn.runs.state import updates_in
from diffattn.runs.store import Run, Step
from diffattn.weights.loading import free_memory

logger = logging.getLogger(__name__)


def fit(run: Run, step: Step, job: Job, label: str = "") -> None:
    """Do what is not done yet. All ranks call this."""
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
        if run.ranks.first(lambda: recipe.max_steps not in map(updates_in, checkpoints.whole())):
            job = _train_within_memory(job, checkpoints, run)
        run.ranks.first(lambda: write_result(job, checkpoints.whole()[-1], run, step))
    score_result(job, run, step)


def _train_within_memory(job: Job, checkpoints: Checkpoints, run: Run) -> Job:
    """Step down after running out of memory, and give the job as it ran.

    Several ranks must start again for that, since the others are waiting inside the step that one has left.
    """
    # Imported late: `Trainer` takes seconds to import, and most users of the package never need it.
    from diffattn.finetuning.training import train

    note = f"the least estimate that was too much for {job.hardware.memory} bytes"
    too_much = run.noted(note) or math.inf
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
            run.note(note, too_much)
            if run.ranks.count > 1:
                raise OutOfMemory(f"Out of memory. Run the same command again, and it takes {leaner.pace}.") from error
            logger.warning("Out of memory with %s. Going on with %s.", job.pace, leaner.pace)
        job = leaner
        free_memory()
