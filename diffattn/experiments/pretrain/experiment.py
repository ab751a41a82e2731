"""Trains every arm at every size with `finetune`'s code, chooses the rates, and measures the results."""

import logging
from contextlib import suppress
from functools import partial
from typing import Any

from diffattn.devices.ranks import Ranks
from diffattn.errors import DivergedError, TrainingError
from diffattn.evaluation.pipeline import run_evaluation
from diffattn.evaluation.planning import EvaluationPlan
from diffattn.evaluation.results import short_number
from diffattn.experiments.pretrain.arms import CONTROL, Arm
from diffattn.experiments.pretrain.measuring import measure_run, plan_tasks, validation_loss
from diffattn.experiments.pretrain.planning import DATA_STAGE, PretrainingPlan, Run
from diffattn.experiments.pretrain.prepared import Prepared
from diffattn.experiments.pretrain.report import write_report
from diffattn.experiments.pretrain.results import assemble
from diffattn.experiments.pretrain.start import write_start
from diffattn.finetuning.job import Job
from diffattn.finetuning.pipeline import train_stage
from diffattn.finetuning.refusals import check_length
from diffattn.finetuning.sizing import disk_needed
from diffattn.hub_configs.model_folder import note_evaluation
from diffattn.runs.output import Output
from diffattn.runs.ownership import CHECKPOINTS_FOLDER, REPORT_STAGE, delete, holds_result, written_files
from diffattn.runs.store import RunState
from diffattn.weights.opening import open_model
from diffattn.weights.tensors import total_bytes

logger = logging.getLogger(__name__)


class Experiment:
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
            evaluations[size] = self._run_tasks(size, found, tasks[size])
        if at_ends := [f"{arm['arm']} at {arm['size']}" for arm in arms if self._is_at_an_end(arm)]:
            self._note(f"The best rate is at an end of --lr, so a better one may lie beyond, for {', '.join(at_ends)}.")
        context = {"settings": plan.settings() | {"max_steps": self.steps}, "tokens_per_step": self.tokens_per_step}
        results = assemble(arms) | context | {"evaluations": evaluations, "notes": self.notes}
        ranks.first(lambda: self._publish(results))
        return results

    def _note(self, words: str) -> None:
        self.notes.append(words)
        logger.warning("%s", words)

    def _is_at_an_end(self, arm: dict[str, Any]) -> bool:
        rates = self.plan.rates[arm["size"]]
        return len(rates) > 1 and arm["lr"] in (rates[0], rates[-1])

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

    def _make_run(self, arm: Arm, lr: float, seed: int) -> Run | None:
        """`None` if the run diverged."""
        run = self.plan.run(arm.size, arm.name, lr, seed)
        stage, start = (Output(self.home.path / name) for name in (run.name, run.start))
        if not self.ranks.first(lambda: holds_result(stage.path)):
            self.ranks.first(lambda: write_start(arm.model, seed, self.data.tokenizer_files, start))
            job = self._job(run, open_model(start.path))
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
        tried = [run for lr in rates if (run := self._make_run(arm, lr, first))]
        if not tried:
            raise TrainingError(
                f"{arm.name} diverged at {arm.size} with every rate. Start again with --overwrite and a lower --lr."
            )
        losses = {run.lr: validation_loss(self.home.path / run.name) for run in tried}
        best = min(tried, key=lambda run: losses[run.lr])
        runs = [best, *filter(None, (self._make_run(arm, best.lr, seed) for seed in others))]

        def measured() -> list[dict[str, Any]]:
            measure = partial(measure_run, data=self.data, ranks=self.ranks.count, scratch=self.home.scratch())
            return [{"seed": run.seed, "folder": run.name} | measure(self.home.path / run.name) for run in runs]

        search = {"lr": best.lr, "validation_loss_by_lr": [[lr, losses.get(lr)] for lr in rates]}
        tokens = {"tokens": round(self.steps * self.tokens_per_step)}
        return arm.described(self.data.tokens_per_example) | tokens | search | {"runs": self.ranks.first(measured)}

    def _run_tasks(self, size: str, arms: list[dict[str, Any]], tasks: EvaluationPlan) -> dict[str, Any]:
        """The first seed's models, with the control as the baseline."""
        ordered = sorted(arms, key=lambda arm: arm["arm"] != CONTROL)
        folders = {arm["arm"]: arm["runs"][0]["folder"] for arm in ordered}
        models = {name: open_model(self.home.path / folder) for name, folder in folders.items()}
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
