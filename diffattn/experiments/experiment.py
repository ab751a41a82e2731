"""Trains every arm with `finetune`'s code, chooses the rates, and compares the arms with `evaluate`'s."""

import logging
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from diffattn.data.encoding import Encoder
from diffattn.devices.hardware import Hardware
from diffattn.errors import DivergedError, SettingsError, TrainingError
from diffattn.evaluation import results as scored
from diffattn.evaluation.pipeline import Evaluation, EvaluationResult
from diffattn.evaluation.planning import EvaluationPlan
from diffattn.evaluation.scores import Scores
from diffattn.evaluation.tasks.perplexity import HeldOut
from diffattn.experiments.arms import Arm, Trial
from diffattn.experiments.command_file import COMMAND_FILE, as_file
from diffattn.finetuning.inputs import GENERATED, Inputs, split_weights
from diffattn.finetuning.job import Job
from diffattn.finetuning.pipeline import train_step
from diffattn.finetuning.planning import data_names
from diffattn.hub_configs.model_folder import note_evaluation
from diffattn.runs.state import is_finished, precious_work
from diffattn.runs.store import Run, Step
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model
from diffattn_settings.commands import Comparing

logger = logging.getLogger(__name__)

REPORT = Step("report", is_precious=False)


@dataclass
class Experiment:
    """`retrofit` and `pretrain` each say how an arm starts. All ranks make the same calls."""

    run: Run
    options: Comparing
    arms: list[Arm]
    steps: dict[Trial, Step]
    inputs: Inputs  # its held-out data chooses the rates
    evaluation: EvaluationPlan
    source: Checkpoint | None = None  # which all arms start as
    models: dict[Trial, Checkpoint] = field(default_factory=dict)  # those that are trained
    chosen: dict[str, list[Trial]] = field(default_factory=dict)  # by arm, those at its best rate
    notes: list[str] = field(default_factory=list)

    def start(self, arm: Arm, step: Step, seed: int) -> Checkpoint:
        """The model from which a trial starts, written if need be."""
        raise NotImplementedError

    def clean_up(self, step: Step) -> None:
        """After a trial. Only the first rank calls this."""

    def conclude(self, results: scored.Results) -> None:
        """Add what is particular to the command, such as the `model` of its `experiment`."""

    def conduct(self, revision: str | None = None) -> EvaluationResult:
        described = [self._train_arm(arm) for arm in self.arms]
        at_ends = [
            arm.name for arm in self.arms if len(arm.rates) > 2 and self.chosen[arm.name][0][1] not in arm.rates[1:-1]
        ]
        if at_ends:
            self._note(f"The best rate is at an end of --lr, so a better one may lie beyond, for {', '.join(at_ends)}.")
        plan = replace(self.evaluation, notes=[*self.evaluation.notes, *self.notes])
        pairs = [(arm.name, arm.control) for arm in self.arms if arm.control]
        evaluation = Evaluation.of(self.run, REPORT, plan, self._entries(), pairs)

        recipe = self.arms[0].recipe
        sources = map(str, split_weights(data_names(self.options)[0])[0])
        evaluation.results["arms"] = described
        evaluation.results["experiment"] = {
            "command": self.run.output.command,
            "data": [Path(name).name if os.path.exists(name) else name for name in sources] or [GENERATED],
            "steps": recipe.max_steps,
            "seeds": self.options.seeds,
            "recipe": recipe.outcome_settings(),
        }
        self.conclude(evaluation.results)
        pinned = replace(self.options, revision=revision or self.options.revision)
        result = evaluation.publish({COMMAND_FILE: as_file(pinned)})
        self.run.ranks.first(lambda: self._write_cards(result.results))
        return result

    def job(self, arm: Arm, trial: Trial, start: Checkpoint) -> Job:
        _, lr, seed = trial
        recipe = replace(arm.recipe, lr=lr, lambda_lr=arm.recipe.lambda_lr or lr, seed=seed)

        def score(model: Checkpoint, dtype: Any) -> float:
            return self._held_out_loss(self.source or start if model is start else model, dtype)

        inputs = replace(self.inputs, scored=len(self._validation.examples))
        follows = bool(precious_work(self.run.root))
        place = self.run.final_place(start)
        return Job(start, recipe, Hardware.detect(), inputs, arm.match, place, follows, score)

    @cached_property
    def _validation(self) -> HeldOut:
        return HeldOut(self.inputs.held_out_examples())

    def _held_out_loss(self, model: Checkpoint, dtype: Any) -> float:
        return Scores(self.run, REPORT, self.evaluation).loss(self._validation, model, dtype)

    def _note(self, words: str) -> None:
        self.notes.append(words)
        logger.warning("%s", words)

    def _train_arm(self, arm: Arm) -> dict[str, Any]:
        if len(arm.rates) > 1 and not self.inputs.held_out:
            raise SettingsError("Choosing among rates takes held-out data, and this run has none. Give --eval-data.")
        first_seed, *other_seeds = arm.seeds
        tried = [trial for lr in arm.rates if self._train(arm, trial := (arm.name, lr, first_seed))]
        if not tried:
            raise TrainingError(f"{arm.name} diverged with every rate. Start again with --overwrite and a lower --lr.")
        losses = {}
        if len(arm.rates) > 1:
            dtype = self.evaluation.dtype
            losses = self.run.ranks.first(lambda: {t[1]: self._held_out_loss(self.models[t], dtype) for t in tried})
        best = min(tried, key=lambda trial: losses.get(trial[1], 0))
        repeats = [trial for seed in other_seeds if self._train(arm, trial := (arm.name, best[1], seed))]
        self.chosen[arm.name] = [best, *repeats]
        tokens = arm.recipe.max_steps * arm.recipe.batch_size * self.inputs.tokens_per_sequence
        return arm.described(tokens, self.inputs.tokens_per_example) | {
            "lr": best[1],
            "validation_loss_by_lr": [[lr, losses.get(lr)] for lr in arm.rates if losses],
            "runs": [{"seed": trial[2], "folder": self.steps[trial].name} for trial in self.chosen[arm.name]],
        }

    def _train(self, arm: Arm, trial: Trial) -> bool:
        """False if the training diverged, and the command has other runs to go on with."""
        run, step = self.run, self.steps[trial]
        if not run.is_done(step):
            job = self.job(arm, trial, self.start(arm, step, trial[2]))
            if trial == next(iter(self.steps)):
                job.announce_memory()
            run.keep_progress(REPORT)  # its held-out losses are kept there
            try:
                train_step(run, step, replace(job, later_steps=self._later_steps()), step.name)
            except DivergedError:
                if arm.runs == 1:
                    raise
                self._note(f"{step.name} diverged, and is left out of every figure.")
                return False
        run.ranks.first(lambda: self.clean_up(step))  # also if a kill came before that
        self.models[trial] = open_model(run.folder(step))
        return True

    def _later_steps(self) -> float:
        """A guess at the work after one training. Scoring a token takes a third of the time of training on it."""
        recipe = self.arms[0].recipe
        step_tokens = recipe.batch_size * self.inputs.tokens_per_sequence
        runs = sum(arm.runs for arm in self.arms) - sum(is_finished(self.run.folder(s)) for s in self.steps.values())
        scored = runs if is_finished(self.run.folder(REPORT)) else 1 + len(self.arms) * (self.options.seeds + 1)
        encoder = Encoder(self.arms[0].model.tokenizer)
        tokens = scored * sum(sum(task.sizes(encoder)) for task in self.evaluation.tasks)
        tokens += 3 * runs * sum(self._validation.sizes(encoder))
        return (runs - 1) * recipe.max_steps + tokens / 3 / step_tokens

    def _entries(self) -> list[scored.Arm]:
        """The baseline comes first: the source, or else a control."""
        entries = [scored.Arm("source", self.source)] if self.source else []
        for arm in sorted(self.arms, key=lambda arm: bool(arm.control and not self.source)):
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
