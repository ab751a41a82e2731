"""`finetune`: the plan of one arm, whose one training fills the output."""

from dataclasses import asdict, replace
from functools import partial

from diffattn.commands.estimate import estimate_of
from diffattn.core.interface import takes_recipe
from diffattn.data.sources import Sources
from diffattn.devices.cards import read_card
from diffattn.devices.ranks import Ranks
from diffattn.finetuning.fitting import fit
from diffattn.finetuning.result import FinetuneResult, read_result
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.planning.continuing import begun, planned
from diffattn.planning.finetune import resolve_finetune
from diffattn.planning.matching import read_match
from diffattn.planning.rehearsing import open_start, rehearsed
from diffattn.planning.requests import read_request
from diffattn.runs.output import Output
from diffattn_settings.commands import Finetune


@takes_recipe(Finetune)
def finetune(options: Finetune) -> FinetuneResult:
    """Fine-tune a converted model, or a plain one as a control, and write the merged result.

    The same call again goes on where the last one stopped.
    """
    request = read_request(options.recipe, options.settings)
    match = None if options.match is None else read_match(options.match)
    card, start = read_card(options.card, options.dry_run), open_start(options.model, options)
    output = Output.at(options.output, options.overwrite, start.folders, "finetune")
    resolve = partial(resolve_finetune, start, request, match, Sources(options))
    if options.dry_run:
        with rehearsed(output, resolve, card) as resolved:
            job = resolved.job(resolved.plan.arms[0])
            job.announce()
            estimate = estimate_of(resolved, card)
        return FinetuneResult(output.path, asdict(job.recipe), job.reports, job.memory.peak, estimate=estimate)

    ranks = Ranks.join()
    with planned(output, ranks, resolve) as (resolved, run):
        destination = ranks.first(lambda: prepare_push(options, start))
        with begun(resolved, run) as resolved:
            (arm,) = resolved.plan.arms
            step, job = resolved.plan.training_step(arm, arm.trained.trials[0]), resolved.job(arm)
            job.announce()
            fit(run, step, replace(job, callbacks=options.callbacks or ()))
            result = read_result(job, run, step)
    return replace(result, commit_url=ranks.first(lambda: finish_push(output.path, destination)))
