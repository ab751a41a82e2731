"""Pretraining from end to end: prepare the data once, train every arm with `finetune`'s code, measure, report."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from diffattn.checkpoint.location import CONFIG_FILE
from diffattn.checkpoint.model import open_checkpoint
from diffattn.checkpoint.output import Output
from diffattn.checkpoint.ownership import (
    CHECKPOINTS_FOLDER,
    REPORT_STAGE,
    delete,
    holds_result,
    with_stages,
    written_files,
)
from diffattn.checkpoint.run_state import RunState, as_asked
from diffattn.checkpoint.tensors import total_bytes
from diffattn.data.forms import Reading
from diffattn.errors import DivergedError, OutputError, SettingsError, TrainingError
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.interface import takes_recipe
from diffattn.model_writer import note_evaluation
from diffattn.ranks import Ranks
from diffattn.stages.evaluate.pipeline import run_evaluation
from diffattn.stages.evaluate.planning import EvaluationPlan, task_names
from diffattn.stages.evaluate.results import short_number
from diffattn.stages.finetune.effects import Effects
from diffattn.stages.finetune.inputs import log_inputs, prepare_inputs
from diffattn.stages.finetune.job import Job
from diffattn.stages.finetune.pipeline import train_stage
from diffattn.stages.finetune.planning import data_names, data_of
from diffattn.stages.finetune.refusals import check_length
from diffattn.stages.finetune.sizing import disk_needed
from diffattn.stages.pretrain.arms import CONTROL, Arm
from diffattn.stages.pretrain.configs import digest_of
from diffattn.stages.pretrain.measuring import measure_run, plan_tasks, validation_loss
from diffattn.stages.pretrain.planning import (
    DATA_STAGE,
    PretrainingPlan,
    Run,
    has_trained,
    plan_pretraining,
    read_recipe,
)
from diffattn.stages.pretrain.prepared import Prepared, glance, records_of, sources_of, write_prepared
from diffattn.stages.pretrain.report import write_report
from diffattn.stages.pretrain.results import assemble
from diffattn.stages.pretrain.start import write_start
from diffattn.stages.pretrain.vocabulary import DEFAULT_VOCABULARY, SAMPLE_CHARS, trained_tokenizer
from diffattn_settings.commands import Evaluating, Measuring, Pretrain
from diffattn_settings.declaring import values_of

logger = logging.getLogger(__name__)

_DECIDE_THE_DATA = "tokens max_steps vocab_size seq_len pack prompt distractors max_rows held_out_examples".split()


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
            results = _Experiment(plan, run.output, ranks).conduct()
    first = next(arm for arm in results["arms"] if arm["size"] == plan.sizes[-1].name)
    model, report = home.output.path / first["runs"][0]["folder"], home.output.path / REPORT_STAGE / "report.html"
    verdicts = [found["verdict"] for found in (*results["comparisons"], *results["scaling"])]
    url = ranks.first(lambda: finish_push(model, destination))
    return PretrainResult(home.output.path, results, report, verdicts, model, url)


def _described(arm: Arm, length: float) -> dict[str, Any]:
    sizes = {"parameters": arm.parameters, "mlp_width": arm.mlp_width, "flops_per_token": arm.flops_per_token(length)}
    return {"size": arm.size, "arm": arm.name, **sizes}


def _costs(plan: PretrainingPlan) -> list[dict[str, Any]]:
    recipe = plan.recipe
    tokens = plan.tokens or (recipe.max_steps and recipe.max_steps * recipe.batch_size * recipe.seq_len)
    arms = [arm for of_size in plan.arms(plan.tokenizer).values() for arm in of_size]
    return [_described(a, recipe.seq_len) | {"planned_runs": plan.count_runs(a.size), "tokens": tokens} for a in arms]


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
        if not options.qa:
            reading.check_all_was_used()
        Effects(plan.request, resumed=False).check_data(inputs, prompt_is_used_later=bool(options.qa))
        log_inputs(inputs, recipe)
        write_prepared(inputs, tokenizer, recipe.seq_len, recipe.pack, stage)


class _Experiment:
    """All ranks make the same calls. The first writes the starting models and the report."""

    def __init__(self, plan: PretrainingPlan, home: Output, ranks: Ranks) -> None:
        self.plan, self.home, self.ranks = plan, home, ranks
        self.data, recipe = Prepared(home.path / DATA_STAGE), plan.recipe
        self.arms = plan.arms(self.data.tokenizer)
        self.tokens_per_step = self.data.tokens_per_sequence * recipe.batch_size
        in_data = recipe.epochs * sum(map(len, self.data.inputs.train)) / recipe.batch_size
        self.steps = recipe.max_steps or max(int(plan.tokens / self.tokens_per_step if plan.tokens else in_data), 1)
        check_length(self.steps, recipe.batch_size)
        self.notes: list[str] = []

    def conduct(self) -> dict[str, Any]:
        plan, ranks = self.plan, self.ranks
        tasks = {size: plan_tasks(plan, [arm.model for arm in arms], self.data) for size, arms in self.arms.items()}
        if (passes := self.data.passes(self.steps * plan.recipe.batch_size)) > 1.05:
            self._note(f"The data has fewer tokens than a run takes, so some of it is repeated {passes:.1f} times.")
        ranks.first(self._require_space)
        arms, evaluations = [], {}
        for size, of_size in self.arms.items():
            arms += (found := [self._train_and_measure(arm) for arm in of_size])
            evaluations[size] = self._evaluate(size, found, tasks[size])
        context = {"settings": plan.settings() | {"max_steps": self.steps}, "tokens_per_step": self.tokens_per_step}
        results = assemble(arms) | context | {"evaluations": evaluations, "notes": self.notes}
        ranks.first(lambda: self._publish(results))
        return results

    def _note(self, words: str) -> None:
        self.notes.append(words)
        logger.warning("%s", words)

    def _job(self, run: Run, start: Any) -> Job:
        recipe = self.plan.recipe_of(run, self.arms[run.size], self.steps)
        return Job(start, recipe, self.plan.hardware, self.data.inputs, follows_training=True)

    def _require_space(self) -> None:
        plan, largest = self.plan, max((arms[0] for arms in self.arms.values()), key=lambda arm: arm.parameters)
        if any(holds_result(self.home.path / name) for name in plan.stages[1:]):
            return  # each run checks for itself too
        models = sum(
            plan.count_runs(a.size) * total_bytes(a.model.tensors) for arms in self.arms.values() for a in arms
        )
        self.home.require_space(models + disk_needed(largest.model, plan.recipe, plan.hardware))

    def _train(self, arm: Arm, lr: float, seed: int) -> Run | None:
        """`None` if the run diverged."""
        run = self.plan.run(arm.size, arm.name, lr, seed)
        stage, start = (Output(self.home.path / name) for name in (run.name, run.start))
        if not self.ranks.first(lambda: holds_result(stage.path)):
            self.ranks.first(lambda: write_start(arm.model, seed, self.data.tokenizer_files, start))
            job = self._job(run, open_checkpoint(start.path))
            if (lr, seed) == (self.plan.rates[arm.size][0], self.plan.seeds[0]):
                job.announce_memory()
            try:
                train_stage(job, stage, self.ranks, label=f"model {run.name}")
            except DivergedError:
                self._note(f"{run.name} diverged, and is left out of every figure.")
                return None
        if "keep_checkpoints" not in self.plan.request.given:
            self.ranks.first(partial(_tidy, stage, start))
        return run

    def _train_and_measure(self, arm: Arm) -> dict[str, Any]:
        rates, (first, *others) = self.plan.rates[arm.size], self.plan.seeds
        tried = [run for lr in rates if (run := self._train(arm, lr, first))]
        if not tried:
            raise TrainingError(
                f"{arm.name} diverged at {arm.size} with every rate. Start again with --overwrite and a lower --lr."
            )
        losses = {run.lr: validation_loss(self.home.path / run.name) for run in tried}
        best = min(tried, key=lambda run: losses[run.lr])
        if len(rates) > 1 and best.lr in (rates[0], rates[-1]):
            self._note(
                f"The best rate of {arm.name} at {arm.size} is at an end of --lr, so a better one may lie beyond."
            )
        runs = [best, *filter(None, (self._train(arm, best.lr, seed) for seed in others))]

        def measured() -> list[dict[str, Any]]:
            measure = partial(measure_run, data=self.data, ranks=self.ranks.count, scratch=self.home.scratch())
            return [{"seed": run.seed, "folder": run.name} | measure(self.home.path / run.name) for run in runs]

        search = {"lr": best.lr, "validation_loss_by_lr": [[lr, losses.get(lr)] for lr in rates]}
        tokens = {"tokens": round(self.steps * self.tokens_per_step)}
        return _described(arm, self.data.tokens_per_example) | tokens | search | {"runs": self.ranks.first(measured)}

    def _evaluate(self, size: str, arms: list[dict[str, Any]], tasks: EvaluationPlan) -> dict[str, Any]:
        """The first seed's models, with the control as the baseline."""
        ordered = sorted(arms, key=lambda arm: arm["arm"] != CONTROL)
        folders = {arm["arm"]: arm["runs"][0]["folder"] for arm in ordered}
        models = {name: open_checkpoint(self.home.path / folder) for name, folder in folders.items()}
        stage = RunState(Output(self.home.path / self.plan.evaluation(size)), "evaluate")
        found = run_evaluation(tasks, models, stage.output, not stage.own_runs(), self.ranks, (), True, folders).results
        kept = ("measures", "means", "comparisons", "collapsed", "notes", "interval_level")
        return {"folder": stage.output.path.name} | {key: found[key] for key in kept}

    def _publish(self, results: dict[str, Any]) -> None:
        for arm in results["arms"]:
            own = [
                c["verdict"]
                for c in results["comparisons"]
                if c["size"] == arm["size"] and arm["arm"] in (c["arm"], CONTROL)
            ]
            for run in arm["runs"]:
                figure = f"The test loss is {run['test_loss']:.4f}, after {short_number(arm['tokens'])} tokens."
                note_evaluation(self.home.path / run["folder"], [figure, *own])
        write_report(results, Output(self.home.path / REPORT_STAGE))


def _tidy(stage: Output, start: Output) -> None:
    """A finished run needs neither its checkpoints nor its start, which together take seven times its own space."""
    progress = stage.path / CHECKPOINTS_FOLDER
    delete({path for path in written_files(stage.path) if path.is_relative_to(progress)}, stage.path)
    delete(written_files(start.path), start.path)
    with suppress(OSError):
        start.path.rmdir()
