"""Trains every arm with `finetune`'s code, chooses the rates, and compares the arms with `evaluate`'s."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from diffattn.data.encoding import Encoder, Example
from diffattn.data.readers import hub_name
from diffattn.errors import DivergedError, SettingsError, TrainingError
from diffattn.evaluation import results as scored
from diffattn.evaluation.measuring import Scores
from diffattn.evaluation.pipeline import Evaluation, EvaluationResult
from diffattn.evaluation.tasks.perplexity import HeldOut
from diffattn.experiments.command_file import COMMAND_FILE, as_file
from diffattn.experiments.experiment import Arm, Experiment, Trial
from diffattn.experiments.scaling import scaling_of
from diffattn.finetuning.held_out import shared_loss
from diffattn.finetuning.inputs import GENERATED, split_weights
from diffattn.finetuning.job import Job
from diffattn.finetuning.pipeline import train_step
from diffattn.finetuning.planning import data_names
from diffattn.finetuning.result import awaits_scoring
from diffattn.hub_configs.model_folder import note_evaluation
from diffattn.runs.state import is_finished
from diffattn.runs.store import Run, Step
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model

REPORT = Step("report", is_precious=False)


@dataclass
class Trials:
    """`retrofit` and `pretrain` differ only in how a trial starts. All ranks make the same calls."""

    plan: Experiment
    run: Run
    steps: dict[Trial, Step]
    start: Callable[[Arm, Trial], Checkpoint]  # which writes that model if need be
    source: Checkpoint | None = None  # with which all starts agree
    clean_up: Callable[[Step], None] = lambda step: None  # after each trial, on the first rank
    models: dict[Trial, Checkpoint] = field(default_factory=dict)  # those that are trained
    chosen: dict[str, list[Trial]] = field(default_factory=dict)  # by arm, those at its best rate

    def best(self, arm: Arm) -> Step:
        return self.steps[self.chosen[arm.name][0]]

    def conduct(self, facts: dict[str, Any], revision: str | None = None) -> EvaluationResult:
        """`facts` go into the results, and `revision` into the file that repeats the command."""
        options, arms = self.plan.options, self.plan.arms
        described = list(map(self._train_arm, arms))
        at_ends = [a.name for a in arms if len(a.rates) > 2 and self.chosen[a.name][0][1] not in a.rates[1:-1]]
        if at_ends:
            words = f"The best rate is at an end of --lr, so a better one may lie beyond, for {', '.join(at_ends)}."
            self.plan.evaluation.note(words)
        pairs = [(arm.name, arm.control) for arm in arms if arm.control]
        evaluation = Evaluation.of(self.run, REPORT, self.plan.evaluation, self._entries(), pairs)

        sources = map(str, split_weights(data_names(options)[0])[0])
        results = evaluation.results
        results["arms"] = described
        results["scaling"] = scaling_of(results)
        results["experiment"] = facts | {
            "command": self.run.output.command,
            "data": [name if hub_name(name) else Path(name).name for name in sources] or [GENERATED],
            "steps": arms[0].recipe.max_steps,
            "seeds": options.seeds,
        }
        result = evaluation.publish({COMMAND_FILE: as_file(replace(options, revision=revision or options.revision))})
        self.run.ranks.first(lambda: self._write_cards(results))
        return result

    def _job(self, arm: Arm, trial: Trial) -> Job:
        _, lr, seed = trial
        start = self.start(arm, trial)
        return replace(
            self.plan.job(arm),
            start=start,
            recipe=replace(arm.recipe, lr=lr, lambda_lr=arm.recipe.lambda_lr or lr, seed=seed),
            inputs=replace(self.plan.inputs, scored=len(self._validation.examples)),
            base_folder=self.run.final_place(start),
            score=lambda model, *how: self._score(self.source or start if model is start else model, *how),
            later_steps=self._later_steps(),
        )

    @cached_property
    def _validation(self) -> HeldOut:
        return HeldOut(self.plan.inputs.held_out_examples())

    def _score(self, model: Checkpoint, dtype: Any, examples: list[Example]) -> float:
        return Scores(self.run, REPORT, self.plan.evaluation).loss(HeldOut(examples), model, dtype)

    def _train_arm(self, arm: Arm) -> dict[str, Any]:
        if len(arm.rates) > 1 and not self.plan.inputs.held_out:
            raise SettingsError("Choosing among rates takes held-out data, and this run has none. Give --eval-data.")
        first_seed, *other_seeds = arm.seeds
        tried = [trial for lr in arm.rates if self._train(arm, trial := (arm.name, lr, first_seed))]
        if not tried:
            raise TrainingError(f"{arm.name} diverged with every rate. Start again with --overwrite and a lower --lr.")
        losses = {}
        if len(arm.rates) > 1:
            loss = partial(shared_loss, self.run.ranks, self._score, list(self._validation.examples))
            losses = {trial[1]: loss(self.models[trial], self.plan.evaluation.dtype) for trial in tried}
        best = min(tried, key=lambda trial: losses.get(trial[1], 0))
        repeats = [trial for seed in other_seeds if self._train(arm, trial := (arm.name, best[1], seed))]
        self.chosen[arm.name] = [best, *repeats]
        return self.plan.described(arm) | {
            "lr": best[1],
            "validation_loss_by_lr": [[lr, losses.get(lr)] for lr in arm.rates if losses],
            "runs": [{"seed": trial[2], "folder": self.steps[trial].name} for trial in self.chosen[arm.name]],
        }

    def _train(self, arm: Arm, trial: Trial) -> bool:
        """False if the training diverged, and the command has other runs to go on with."""
        run, step = self.run, self.steps[trial]
        if not run.is_done(step) or awaits_scoring(run, step):
            job = self._job(arm, trial)
            if trial == next(iter(self.steps)):
                job.announce()
            run.keep_progress(REPORT)  # its held-out losses are kept there
            try:
                train_step(run, step, job, step.name)
            except DivergedError:
                if arm.runs == 1:
                    raise
                self.plan.evaluation.note(f"{step.name} diverged, and is left out of every figure.")
                return False
        run.ranks.first(lambda: self.clean_up(step))  # also if a kill came before that
        self.models[trial] = open_model(run.folder(step))
        return True

    def _later_steps(self) -> float:
        """A guess at the work after one training. Scoring a token takes a third of the time of training on it."""
        arms, steps = self.plan.arms, self.steps.values()
        runs = sum(arm.runs for arm in arms) - sum(is_finished(self.run.folder(step)) for step in steps)
        scored = runs if is_finished(self.run.folder(REPORT)) else 1 + len(arms) * (self.plan.options.seeds + 1)
        encoder = Encoder(arms[0].model.tokenizer)
        tokens = scored * sum(sum(task.sizes(encoder)) for task in self.plan.evaluation.tasks)
        tokens += 3 * runs * sum(self._validation.sizes(encoder))
        return (runs - 1) * arms[0].recipe.max_steps + tokens / 3 / self.plan.tokens_per_step

    def _entries(self) -> list[scored.Arm]:
        """The baseline comes first: the source, or else a control."""
        entries = [scored.Arm("source", self.source)] if self.source else []
        for arm in sorted(self.plan.arms, key=lambda arm: bool(arm.control and not self.source)):
            first, *others = self.chosen[arm.name]
            against = entries[0].name if entries and (self.source or not arm.control) else None
            entries.append(scored.Arm(arm.name, self.models[first], against))
            entries += [scored.Arm(f"{arm.name}, seed {t[2]}", self.models[t], repeats=arm.name) for t in others]
        return entries

    def _write_cards(self, results: scored.Results) -> None:
        for name, trials in self.chosen.items():
            own = [found["verdict"] for found in results["comparisons"] if name in (found["model"], found["against"])]
            findings = [f"In this comparison, this model is {name}. {results['advice']['answer']}", *own]
            for trial in trials:
                note_evaluation(self.run.folder(self.steps[trial]), findings + results["notes"], self.run.scratch)
