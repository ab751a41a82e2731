"""Trains every arm at every size with `finetune`'s code, chooses the rates, and measures the results."""

import logging
from typing import Any

from diffattn.errors import DivergedError, TrainingError
from diffattn.evaluation.pipeline import evaluate_step
from diffattn.evaluation.planning import EvaluationPlan
from diffattn.evaluation.results import short_number
from diffattn.experiments.pretrain.arms import CONTROL, Arm
from diffattn.experiments.pretrain.measuring import measure_run, plan_tasks, validation_loss
from diffattn.experiments.pretrain.planning import PretrainingPlan, Trial
from diffattn.experiments.pretrain.prepared import Prepared
from diffattn.experiments.pretrain.report import write_report
from diffattn.experiments.pretrain.results import assemble
from diffattn.experiments.pretrain.start import write_start
from diffattn.experiments.pretrain.steps import Steps
from diffattn.finetuning.job import Job
from diffattn.finetuning.pipeline import train_step
from diffattn.finetuning.refusals import check_length
from diffattn.finetuning.sizing import disk_needed
from diffattn.hub_configs.model_folder import note_evaluation
from diffattn.runs.disk import require_space
from diffattn.runs.state import is_finished, saved_step
from diffattn.runs.store import Run, Step
from diffattn.weights.opening import open_model
from diffattn.weights.tensors import total_bytes

logger = logging.getLogger(__name__)


class Experiment:
    """All ranks make the same calls. The first writes the starting models and the report."""

    def __init__(self, plan: PretrainingPlan, steps: Steps, data: Prepared, run: Run) -> None:
        self.plan = plan
        self.steps = steps
        self.data = data
        self.run = run
        self.arms = plan.arms(data.tokenizer)
        self.notes: list[str] = []
        recipe = plan.recipe
        self.tokens_per_step = data.tokens_per_sequence * recipe.batch_size
        in_data = recipe.epochs * sum(map(len, data.inputs.train)) / recipe.batch_size
        self.max_steps = recipe.max_steps or max(int(plan.tokens / self.tokens_per_step if plan.tokens else in_data), 1)
        check_length(self.max_steps, recipe.batch_size)

    def conduct(self) -> dict[str, Any]:
        plan = self.plan
        tasks = {size: plan_tasks(plan, [arm.model for arm in arms], self.data) for size, arms in self.arms.items()}
        passes = self.data.passes(self.max_steps * plan.recipe.batch_size)
        if passes > 1.05:
            self._note(f"The data has fewer tokens than a run takes, so some of it is repeated {passes:.1f} times.")
        self.run.ranks.first(self._require_space)
        arms = []
        evaluations = {}
        for size, of_size in self.arms.items():
            measured = [self._train_and_measure(arm) for arm in of_size]
            evaluations[size] = self._run_tasks(size, measured, tasks[size])
            arms += measured
        at_ends = [f"{arm['arm']} at {arm['size']}" for arm in arms if self._is_at_an_end(arm)]
        if at_ends:
            self._note(f"The best rate is at an end of --lr, so a better one may lie beyond, for {', '.join(at_ends)}.")
        context = {"settings": plan.settings() | {"max_steps": self.max_steps}, "tokens_per_step": self.tokens_per_step}
        results = assemble(arms) | context | {"evaluations": evaluations, "notes": self.notes}
        self.run.ranks.first(lambda: self._publish(results))
        return results

    def _note(self, words: str) -> None:
        self.notes.append(words)
        logger.warning("%s", words)

    def _is_at_an_end(self, arm: dict[str, Any]) -> bool:
        rates = self.plan.rates[arm["size"]]
        return len(rates) > 1 and arm["lr"] in (rates[0], rates[-1])

    def _require_space(self) -> None:
        if any(is_finished(self.run.folder(step)) for step in self.steps.trials.values()):
            return  # each model checks for itself as it is written
        arms = [arm for of_size in self.arms.values() for arm in of_size]
        models = sum(self.plan.count_runs(arm.size) * total_bytes(arm.model.tensors) for arm in arms)
        largest = max(arms, key=lambda arm: arm.parameters)
        require_space(self.run.root, models + disk_needed(largest.model, self.plan.recipe, self.plan.hardware))

    def _train(self, arm: Arm, lr: float, seed: int) -> Trial | None:
        """`None` if the training diverged."""
        plan, run = self.plan, self.run
        trial = plan.trial(arm.size, arm.name, lr, seed)
        data = [[report.fingerprint for report in self.data.inputs.reports], self.data.inputs.weights]
        step = self.steps.trials[trial].with_inputs(tokens=data)
        start = self.steps.starts[trial].with_inputs(tokens=data)
        if run.is_done(step):
            run.ranks.first(lambda: self._clean_up(step, start))  # in case a kill came before that
            return trial
        if not run.is_done(start):  # it is kept, since another machine may draw other numbers from the same seed
            run.ranks.first(lambda: write_start(arm.model, seed, self.data.tokenizer_files, run, start))
        recipe = plan.recipe_of(trial, self.arms[arm.size], self.max_steps)
        job = Job(open_model(run.folder(start)), recipe, plan.hardware, self.data.inputs, follows_training=True)
        if (lr, seed) == (plan.rates[arm.size][0], plan.seeds[0]):
            job.announce_memory()
        try:
            train_step(run, step, job, label=f"model {trial.name}")
        except DivergedError:
            self._note(f"{trial.name} diverged, and is left out of every figure.")
            return None
        run.ranks.first(lambda: self._clean_up(step, start))
        return trial

    def _clean_up(self, step: Step, start: Step) -> None:
        """The checkpoints and the start take seven times the model's own space. Those that were asked for stay."""
        recorded = saved_step(self.run.folder(step))["defaults"]
        if step.defaults["keep_checkpoints"] == recorded.get("keep_checkpoints") == 0:
            self.run.remove(step, only_progress=True)
            self.run.remove(start)

    def _train_and_measure(self, arm: Arm) -> dict[str, Any]:
        rates = self.plan.rates[arm.size]
        first_seed, *other_seeds = self.plan.seeds
        tried = list(filter(None, (self._train(arm, lr, first_seed) for lr in rates)))
        if not tried:
            raise TrainingError(
                f"{arm.name} diverged at {arm.size} with every rate. Start again with --overwrite and a lower --lr."
            )
        losses = {trial.lr: validation_loss(self.run.root / trial.name) for trial in tried}
        best = min(tried, key=lambda trial: losses[trial.lr])
        trials = [best, *filter(None, (self._train(arm, best.lr, seed) for seed in other_seeds))]
        return arm.described(self.data.tokens_per_example) | {
            "tokens": round(self.max_steps * self.tokens_per_step),
            "lr": best.lr,
            "validation_loss_by_lr": [[lr, losses.get(lr)] for lr in rates],
            "runs": self.run.ranks.first(lambda: list(map(self._measure, trials))),
        }

    def _measure(self, trial: Trial) -> dict[str, Any]:
        found = measure_run(self.run.root / trial.name, self.data, self.run.ranks.count, self.run.scratch)
        return {"seed": trial.seed, "folder": trial.name} | found

    def _run_tasks(self, size: str, arms: list[dict[str, Any]], tasks: EvaluationPlan) -> dict[str, Any]:
        """The first seed's models, with the control as the baseline."""
        ordered = sorted(arms, key=lambda arm: arm["arm"] != CONTROL)
        names = {arm["arm"]: arm["runs"][0]["folder"] for arm in ordered}
        models = {arm: open_model(self.run.root / name) for arm, name in names.items()}
        folders = {arm: self.run.output.path / name for arm, name in names.items()}
        step = self.steps.evaluations[size]
        found = evaluate_step(self.run, step, tasks, models, folders).results
        kept = ("measures", "means", "comparisons", "collapsed", "notes", "interval_level")
        return {"folder": step.name} | {key: found[key] for key in kept}

    def _publish(self, results: dict[str, Any]) -> None:
        for arm in results["arms"]:
            at_size = [comparison for comparison in results["comparisons"] if comparison["size"] == arm["size"]]
            verdicts = [comparison["verdict"] for comparison in at_size if arm["arm"] in (comparison["arm"], CONTROL)]
            for trial in arm["runs"]:
                figure = f"The test loss is {trial['test_loss']:.4f}, after {short_number(arm['tokens'])} tokens."
                note_evaluation(self.run.root / trial["folder"], [figure, *verdicts], self.run.scratch)
        with self.run.writing(self.steps.report, {}) as folder:
            write_report(results, folder)
