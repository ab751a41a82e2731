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
from diffattn.experiments.pretrain.configs import digest_of
from diffattn.experiments.pretrain.experiment import Experiment
from diffattn.experiments.pretrain.planning import (
    DATA_STAGE,
    PretrainingPlan,
    has_trained,
    plan_pretraining,
    read_recipe,
)
from diffattn.experiments.pretrain.prepared import Prepared, glance, records_of, sources_of, write_prepared
from diffattn.experiments.pretrain.vocabulary import DEFAULT_VOCABULARY, SAMPLE_CHARS, trained_tokenizer
from diffattn.finetuning.effects import Effects
from diffattn.finetuning.inputs import log_inputs, prepare_inputs
from diffattn.finetuning.planning import data_names, data_of
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.runs.output import Output
from diffattn.runs.ownership import REPORT_STAGE, delete, holds_result, with_stages, written_files
from diffattn.runs.store import RunState, as_asked
from diffattn.weights.location import CONFIG_FILE
from diffattn_settings.commands import Evaluating, Measuring, Pretrain
from diffattn_settings.declaring import values_of

logger = logging.getLogger(__name__)

_DECIDE_THE_DATA = (
    *("tokens", "max_steps", "vocab_size", "seq_len", "pack_len", "pack"),
    *("prompt", "distractors", "max_rows", "held_out_examples"),
)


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
    request, home = read_recipe(options), RunState(Output.at(options.output), "pretrain")
    if (home.output.path / CONFIG_FILE).exists():
        raise OutputError(f"{home.output.path} holds a model. Give pretrain a folder of its own.")
    home.output.check(options.overwrite or home.any_exists())
    own = [
        str(getattr(options, name)) for name in ("config", "tokens", "variant", "control", "seeds", "lr", "tokenizer")
    ]
    asked = as_asked(request.recipe.outcome_settings(), own, *data_names(options))
    begun = None if options.overwrite else home.begun(asked)
    plan = plan_pretraining(options, request, begun)
    task_names(Evaluating(**values_of(options, Measuring)))
    if options.dry_run:
        return PretrainResult(home.output.path, {"arms": _costs(plan)})

    if options.prepare_only and any(map(has_trained, home.own_runs())):
        raise SettingsError(
            f"Training has begun in {home.output.path}. Leave out --prepare-only, or choose another folder."
        )
    ranks = Ranks.join()
    destination = ranks.first(lambda: prepare_push(options, plan.arms(plan.tokenizer)[plan.sizes[-1].name][0].model))
    with ranks.first_enters(home.output.locked):
        identity = ranks.first(lambda: _identity(plan) | {"asked": asked})
        begun = ranks.first(lambda: _to_go_on_with(home, begun, identity))
        with ranks.first_enters(lambda: home.running(identity, begun)) as run:
            ranks.first(lambda: _prepare(plan, run))
            if options.prepare_only:
                return PretrainResult(home.output.path, {"arms": _costs(plan)})
            results = Experiment(plan, run.output, ranks).conduct()
    first = next(arm for arm in results["arms"] if arm["size"] == plan.sizes[-1].name)
    model, report = home.output.path / first["runs"][0]["folder"], home.output.path / REPORT_STAGE / "report.html"
    verdicts = [found["verdict"] for found in (*results["comparisons"], *results["scaling"])]
    url = ranks.first(lambda: finish_push(model, destination))
    return PretrainResult(home.output.path, results, report, verdicts, model, url)


def _costs(plan: PretrainingPlan) -> list[dict[str, Any]]:
    recipe = plan.recipe
    tokens = plan.tokens or (recipe.max_steps and recipe.max_steps * recipe.batch_size * recipe.seq_len)
    arms = [arm for of_size in plan.arms(plan.tokenizer).values() for arm in of_size]
    return [a.described(recipe.seq_len) | {"planned_runs": plan.count_runs(a.size), "tokens": tokens} for a in arms]


def _identity(plan: PretrainingPlan) -> dict[str, Any]:
    reading = [str(plan.options.columns), plan.options.documents is not None]
    return {
        "settings": plan.settings(),
        "config": [size.digest for size in plan.sizes],
        "tokenizer": plan.tokenizer and digest_of([plan.tokenizer.get_vocab(), plan.tokenizer.chat_template]),
        "data": [*glance(plan.options), *reading],
        "stages": plan.stages,
    }


def _to_go_on_with(home: RunState, begun: RunState | None, identity: dict[str, Any]) -> RunState | None:
    if begun and not has_trained(begun):  # then all may change that leaves the prepared data as it is
        folder, saved = begun.output.path, begun.saved()
        if holds_result(folder / DATA_STAGE):
            fixed = {key: identity["settings"].get(key) for key in _DECIDE_THE_DATA}
            begun.require_same(
                saved | {key: identity[key] for key in ("tokenizer", "data")} | {"settings": saved["settings"] | fixed}
            )
        for stage in with_stages(folder)[2:]:
            delete(written_files(stage), folder)
        begun.save(identity)
    elif begun and _widens(begun.saved(), identity):
        kept = {key: begun.saved()["settings"][key] for key in ("lr", "seeds")}
        begun.require_same(identity | {"settings": identity["settings"] | kept, "stages": begun.saved()["stages"]})
        begun.save(identity)
    if begun := begun or home.interrupted(identity):
        begun.require_same(identity)
        logger.info("Going on with the run in %s.", begun.output.path)
    return begun


def _widens(saved: dict[str, Any], identity: dict[str, Any]) -> bool:
    """Whether every run that was planned keeps its folder and its rate, so that more rates or seeds can be added."""
    rates = zip(saved["settings"]["lr"], identity["settings"]["lr"], strict=False)
    return set(saved["stages"]) < set(identity["stages"]) and all(set(old) <= set(new) for old, new in rates)


def _prepare(plan: PretrainingPlan, run: RunState) -> None:
    stage, options, recipe = Output(run.output.path / DATA_STAGE), plan.options, plan.recipe
    with stage.locked():
        if holds_result(stage.path):
            Prepared(stage.path).require_whole()
            return
        stage.check(overwrite=True)
        if (tokenizer := plan.tokenizer) is None:
            sources = [records_of(source, options) for source in sources_of(options)]
            chars, size = SAMPLE_CHARS // len(sources), options.vocab_size or DEFAULT_VOCABULARY
            tokenizer = trained_tokenizer(sources, chars, size, recipe.prompt)
            logger.info("Made a tokenizer of %s tokens from the data.", f"{len(tokenizer):,}")
        model, reading = plan.arms(tokenizer)[plan.sizes[0].name][0].model, Reading.of(options)
        wanted = plan.tokens or (recipe.max_steps or math.inf) * recipe.batch_size * recipe.seq_len
        inputs = prepare_inputs(*data_of(options), model, recipe, stage.scratch(), reading, wanted)
        inputs.refuse_losing_most(recipe.seq_len)
        if not options.qa:
            reading.check_all_was_used()
        Effects(plan.request, resumed=False).check_data(inputs, prompt_is_used_later=bool(options.qa))
        log_inputs(inputs, recipe)
        write_prepared(inputs, tokenizer, recipe.pack_len, recipe.pack, stage)
