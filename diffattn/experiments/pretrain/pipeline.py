"""Pretraining from end to end: check the call, prepare the data once, and run the experiment."""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffattn.core.interface import takes_recipe
from diffattn.data.forms import Reading
from diffattn.devices.ranks import Ranks
from diffattn.errors import OutputError, SettingsError
from diffattn.evaluation.planning import task_names
from diffattn.experiments.pretrain.experiment import Experiment
from diffattn.experiments.pretrain.planning import (
    PretrainingPlan,
    plan_pretraining,
    read_recipe,
)
from diffattn.experiments.pretrain.prepared import Prepared, records_of, sources_of, write_prepared
from diffattn.experiments.pretrain.steps import Steps
from diffattn.experiments.pretrain.vocabulary import DEFAULT_VOCABULARY, SAMPLE_CHARS, trained_tokenizer
from diffattn.finetuning.effects import Effects
from diffattn.finetuning.inputs import log_inputs, prepare_inputs
from diffattn.finetuning.planning import data_names, data_of
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.runs.fingerprints import call_of
from diffattn.runs.output import Output
from diffattn.runs.state import precious_work
from diffattn.runs.store import Run, Step
from diffattn.weights.location import CONFIG_FILE
from diffattn_settings.commands import Evaluating, Measuring, Pretrain
from diffattn_settings.declaring import values_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainResult:
    output: Path
    results: dict[str, Any]  # as in results.json; without training, only `arms` with their sizes and costs
    # The rest is empty after `dry_run` or `prepare_only`.
    report: Path | None = None
    verdicts: list[str] = field(default_factory=list)
    model: Path | None = None  # the first variant at the last size, with its best rate and the first seed
    commit_url: str | None = None


@takes_recipe(Pretrain)
def pretrain(options: Pretrain) -> PretrainResult:
    """Train models from random weights, and write them and `report/` in `output`.

    The same call again goes on where the last one stopped.
    """
    request = read_recipe(options)
    output = Output.at(options.output, options.overwrite, command="pretrain")
    if (output.path / CONFIG_FILE).exists():
        raise OutputError(f"{output.path} holds a model. Give pretrain a folder of its own.")
    task_names(Evaluating(**values_of(options, Measuring)))
    if options.dry_run:
        return PretrainResult(output.path, {"arms": _costs(plan_pretraining(options, request, {}))})

    own = ("config", "tokens", "variant", "control", "seeds", "lr", "tokenizer")
    call = call_of(request.recipe.outcome_settings(), [str(getattr(options, key)) for key in own], *data_names(options))
    ranks = Ranks.join()
    with Run.locked(output, ranks, call) as run:
        plan = plan_pretraining(options, request, run.defaults())
        steps = ranks.first(lambda: Steps.of(plan, run))
        if options.prepare_only and set(precious_work(output.path)) - {steps.data.name}:
            raise SettingsError(
                f"Training has begun in {output.path}. Leave out --prepare-only, or choose another folder."
            )
        largest = plan.arms(plan.tokenizer)[plan.sizes[-1].name][0].model
        destination = ranks.first(lambda: prepare_push(options, largest))
        with run.doing(steps.in_order()) as run:
            if not run.is_done(steps.data, may_reuse=False):  # its inputs have only a glance at the data
                ranks.first(lambda: _prepare(plan, run, steps.data))
            data = Prepared(run.folder(steps.data))
            ranks.first(data.require_whole)
            if options.prepare_only:
                return PretrainResult(output.path, {"arms": _costs(plan)})
            results = Experiment(plan, steps, data, run).conduct()
    first = next(arm for arm in results["arms"] if arm["size"] == plan.sizes[-1].name)
    model = output.path / first["runs"][0]["folder"]
    verdicts = [found["verdict"] for found in (*results["comparisons"], *results["scaling"])]
    url = ranks.first(lambda: finish_push(model, destination))
    return PretrainResult(output.path, results, run.final_folder(steps.report) / "report.html", verdicts, model, url)


def _costs(plan: PretrainingPlan) -> list[dict[str, Any]]:
    recipe = plan.recipe
    tokens = plan.tokens or (recipe.max_steps and recipe.max_steps * recipe.batch_size * recipe.seq_len)
    arms = [arm for of_size in plan.arms(plan.tokenizer).values() for arm in of_size]
    return [a.described(recipe.seq_len) | {"planned_runs": plan.count_runs(a.size), "tokens": tokens} for a in arms]


def _prepare(plan: PretrainingPlan, run: Run, step: Step) -> None:
    options, recipe, tokenizer = plan.options, plan.recipe, plan.tokenizer
    if tokenizer is None:
        sources = [records_of(source, options) for source in sources_of(options)]
        size = options.vocab_size or DEFAULT_VOCABULARY
        tokenizer = trained_tokenizer(sources, SAMPLE_CHARS // len(sources), size, recipe.prompt)
        logger.info("Made a tokenizer of %s tokens from the data.", f"{len(tokenizer):,}")
    model = plan.arms(tokenizer)[plan.sizes[0].name][0].model
    reading = Reading.of(options)
    wanted = plan.tokens or (recipe.max_steps or math.inf) * recipe.batch_size * recipe.seq_len
    inputs = prepare_inputs(*data_of(options), model, recipe, run.scratch, reading, wanted)
    inputs.refuse_losing_most(recipe.seq_len)
    if not options.qa:
        reading.check_all_was_used()
    Effects(plan.request, resumed=False).check_data(inputs, prompt_is_used_later=bool(options.qa))
    log_inputs(inputs, recipe)
    with run.writing(step, {}) as folder:
        write_prepared(inputs, tokenizer, recipe.pack_len, recipe.pack, folder)
