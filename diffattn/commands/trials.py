"""Trains the arms of an experiment, lets each keep its best rate, and compares them. All ranks make the same calls."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from diffattn.commands.command_file import COMMAND_FILE
from diffattn.commands.costs import costs_of
from diffattn.core.activity import doing
from diffattn.data.encoding import Example
from diffattn.errors import DivergedError, TrainingError
from diffattn.evaluation.advice import advise
from diffattn.evaluation.measuring import Scores
from diffattn.evaluation.publishing import EvaluationResult, publish
from diffattn.evaluation.results import Choice, Results
from diffattn.evaluation.scoring import evaluate_plan
from diffattn.evaluation.tasks.perplexity import HeldOut
from diffattn.finetuning.fitting import fit
from diffattn.finetuning.job import Job
from diffattn.finetuning.result import awaits_scoring
from diffattn.finetuning.trackers import TrackedRun
from diffattn.hub_configs.model_folder import note_evaluation
from diffattn.planning.resolved import Resolved
from diffattn.runs.fingerprints import digest_of
from diffattn.runs.plan import Arm, Plan, Trial
from diffattn.runs.state import is_finished
from diffattn.runs.store import Run
from diffattn.weights.as_trained import as_trained
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model

logger = logging.getLogger(__name__)


@dataclass
class Trials:
    """`retrofit` and `pretrain` differ only in how a trial starts."""

    resolved: Resolved
    run: Run
    start: Callable[[Arm, Trial], Checkpoint]  # which writes that model if need be
    source: Checkpoint | None = None  # with which all starts agree
    chosen: dict[str, list[Trial]] = field(default_factory=dict)  # by arm, those at its best rate
    _begun: int = 0
    _notes: list[str] = field(default_factory=list)

    @property
    def plan(self) -> Plan:
        return self.resolved.plan

    def conduct(self, command_file: str) -> EvaluationResult:
        plan = self.plan
        self.resolved.job(plan.trained_arms[0]).announce()
        choices = {arm.name: self._train_arm(arm) for arm in plan.trained_arms}
        rates = {arm.name: arm.trained.rates for arm in plan.trained_arms if len(arm.trained.rates) > 2}
        if at_ends := [name for name in rates if choices[name].lr not in rates[name][1:-1]]:
            self._note(f"The best rate is at an end of --lr, so a better one may lie beyond, for {', '.join(at_ends)}.")

        evaluation = evaluate_plan(plan, self._models(), self._scores)
        notes = [*evaluation.results.notes, *self._notes]
        results = replace(evaluation.results, notes=notes, costs=costs_of(self.resolved), choices=choices)
        published = publish(replace(evaluation, results=results), self._scores, {COMMAND_FILE: command_file})
        self.run.ranks.first(lambda: self._write_cards(results))
        self._track(results)
        return published

    def _note(self, words: str) -> None:
        logger.warning("%s", words)
        self._notes.append(words)

    # Training

    def _train_arm(self, arm: Arm) -> Choice:
        training = arm.trained
        first_seed = training.seeds[0]
        tried = [trial for trial in training.trials if trial.seed == first_seed and self._train(arm, trial)]
        if not tried:
            raise TrainingError(f"{arm.name} diverged with every rate. Start again with --overwrite and a lower --lr.")
        losses = {}
        if len(training.rates) > 1:
            losses = {
                one.lr: self._scores.loss(self._validation, self._model(arm, one), self._scores.dtype) for one in tried
            }
        best = min(tried, key=lambda trial: losses.get(trial.lr, 0))
        repeats = [trial for trial in training.trials if trial.lr == best.lr and trial.seed != first_seed]
        self.chosen[arm.name] = [best, *(trial for trial in repeats if self._train(arm, trial))]
        by_rate = [(lr, losses.get(lr)) for lr in training.rates if losses]
        return Choice(best.lr, by_rate, {trial.seed: trial.folder for trial in self.chosen[arm.name]})

    def _train(self, arm: Arm, trial: Trial) -> bool:
        """False if the training diverged, and the arm has other runs to go on with."""
        run, step = self.run, self.plan.training_step(arm, trial)
        divergence = f"{trial.folder} diverged with {digest_of(step.inputs)}"
        may_fail = arm.trained.runs > 1
        has_diverged = may_fail and bool(run.noted(divergence))
        self._begun += 1
        which = f"run {self._begun} of {sum(other.trained.runs for other in self.plan.trained_arms)}"
        if not has_diverged and (not run.is_done(step) or awaits_scoring(run, step)):
            job = self._job(arm, trial)
            run.keep_progress(self.plan.report_step)  # its held-out losses are kept there
            try:
                with doing(which):
                    fit(run, step, job, f"{trial.folder}, {which}")
            except DivergedError:
                if not may_fail:
                    raise
                has_diverged = True
                run.ranks.first(lambda: run.note(divergence, True))
        if has_diverged:
            self._note(f"{trial.folder} diverged, and is left out of every figure.")
        elif not arm.trained.keeps_checkpoints:  # also if a kill came before that
            run.ranks.first(lambda: run.remove(step, only_progress=True))
            run.ranks.first(lambda: run.remove(self.plan.start_step(arm, trial)))
        return not has_diverged

    def _job(self, arm: Arm, trial: Trial) -> Job:
        start = self.start(arm, trial)
        job = self.resolved.job(arm, trial, start)
        return replace(
            job,
            base_folder=self.run.final_place(start),
            score=partial(self._loss, start),
            scores_in_4_bits=self.plan.scored.load_in_4bit,
            later_updates=self._later_updates(job),
            tracked=TrackedRun(arm.name + arm.trained.suffix_of(trial), self.run.output.path),
        )

    def _later_updates(self, job: Job) -> float:
        """A guess at the work after one training. Scoring a token takes a third of the time of training on it."""
        arms = [arm.trained for arm in self.plan.trained_arms]
        finished = sum(is_finished(self.run.root / trial.folder) for training in arms for trial in training.trials)
        runs = sum(training.runs for training in arms) - finished
        has_report = is_finished(self.run.folder(self.plan.report_step))
        scored = runs if has_report else 1 + len(arms) * (len(arms[0].seeds) + 1)
        tokens = scored * self.resolved.tasks.tokens
        tokens += 3 * runs * sum(len(example.ids) for example in self._validation.examples)
        return (runs - 1) * job.recipe.max_steps + tokens / 3 / (job.recipe.batch_size * job.data.tokens_per_sequence)

    # Scoring

    @cached_property
    def _scores(self) -> Scores:
        return Scores(self.run, self.plan.report_step, self.plan.scored, self.resolved.tasks)

    @cached_property
    def _validation(self) -> HeldOut:
        return HeldOut(self.resolved.held_out.examples())

    def _loss(self, start: Checkpoint, model: Checkpoint, dtype: Any, examples: list[Example]) -> float:
        return self._scores.loss(HeldOut(examples), self.source or start if model is start else model, dtype)

    def _model(self, arm: Arm, trial: Trial) -> Checkpoint:
        model = open_model(self.run.root / trial.folder)
        return as_trained(model, self.start(arm, trial)) if self.plan.scored.load_in_4bit else model

    def _models(self) -> dict[str, list[Checkpoint]]:
        """The baseline comes first: the source, or else a control."""
        arms = self.plan.arms if self.source else sorted(self.plan.arms, key=lambda arm: arm.role != "control")
        sources = {arm.name: [self.source] for arm in arms if self.source and arm.role == "source"}
        return sources | {
            arm.name: [self._model(arm, one) for one in self.chosen[arm.name]] for arm in arms if arm.training
        }

    def _track(self, results: Results) -> None:
        """As one more run of the group, and only once for the same results."""
        run, trackers = self.run, self.plan.trained_arms[0].trained.recipe.report_to
        if not trackers:
            return
        values: dict[str, Any] = {
            f"{arm}/{key}": mean for arm in results.arms for key, mean in results.means[arm].items()
        }
        for arm, (_, found) in results.headline.items():
            low, high = found.interval or (None, None)
            values |= {f"{arm}/lead": found.difference, f"{arm}/lead_low": low, f"{arm}/lead_high": high}
        values = {key: value for key, value in values.items() if value is not None}
        values["verdict"] = advise(results, {}).answer
        note = f"{', '.join(trackers)} got the verdict {digest_of(values)}"
        if not run.noted(note):
            TrackedRun("verdict", run.output.path).log(trackers, values, run.scratch, run.ranks.index == 0)
            run.ranks.first(lambda: run.note(note, True))

    def _write_cards(self, results: Results) -> None:
        """Also those of the runs that are not chosen, which may have been in an earlier verdict."""
        answer = advise(results, {}).answer
        for arm in self.plan.trained_arms:
            own = [found.verdict for found in results.findings if arm.name in (found.model, found.against)]
            findings = [f"In this comparison, this model is {arm.name}. {answer}", *own, *results.notes]
            passed_over = [f"This model is in no verdict. That on {arm.name} rests on its other runs."]
            for trial in arm.trained.trials:
                if is_finished(folder := self.run.root / trial.folder):
                    note_evaluation(
                        folder, findings if trial in self.chosen[arm.name] else passed_over, self.run.scratch
                    )
