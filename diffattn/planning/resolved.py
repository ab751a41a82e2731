"""What resolving a command takes and gives."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from diffattn.conversion.conversion import ConversionPlan
from diffattn.data.held_out import HeldOutData
from diffattn.data.holding_out import HELD_OUT_SHARE
from diffattn.data.prepared import Prepared
from diffattn.data.preparing import FEWEST_HELD_OUT
from diffattn.data.sources import GENERATED, Sources
from diffattn.devices.ranks import Ranks
from diffattn.evaluation.settings import Suite
from diffattn.finetuning.job import Job
from diffattn.finetuning.sizing import disk_needed
from diffattn.runs.fingerprints import tokenizer_digest
from diffattn.runs.output import Output
from diffattn.runs.plan import Arm, Origin, Plan, Trial
from diffattn.runs.store import Run
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import short_names
from diffattn.weights.tensors import total_bytes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Situation:
    output: Output
    scratch: Path
    stored: Plan  # that of the run to go on with. A new run has one without arms.
    run: Run | None = None  # A dry run has none.

    @property
    def ranks(self) -> Ranks:
        return self.run.ranks if self.run else Ranks()

    def origin(self, model: Checkpoint) -> Origin:
        """It reads all the weights, so a new run asks for it only after its other input is checked."""
        fingerprint = self.ranks.first(lambda: model.fingerprint) if self.run else None
        return Origin(short_names([model])[0], fingerprint, tokenizer_digest(model))


@dataclass(frozen=True)
class Resolved:
    """A plan, with the inputs that were opened to make it."""

    plan: Plan
    models: dict[str, list[Checkpoint]]  # by arm, as they start, though they may not be written yet
    data: dict[str, Prepared] = field(default_factory=dict)  # by folder
    held_out: HeldOutData = field(default_factory=HeldOutData)  # what the trainings are scored on, to choose a rate
    suite: Suite | None = None
    sources: Sources | None = None
    conversions: dict[str, ConversionPlan] = field(default_factory=dict)  # by the folder of a start

    @property
    def tasks(self) -> Suite:
        assert self.suite is not None, f"this {self.plan.command} scores nothing"
        return self.suite

    def job(self, arm: Arm, trial: Trial | None = None, start: Checkpoint | None = None) -> Job:
        trial, start = trial or arm.trained.trials[0], start or self.models[arm.name][0]
        return Job.of(arm, trial, start, self.data[arm.trained.data], self.held_out)

    def with_data_kept(self, run: Run) -> "Resolved":
        return replace(self, data={data.folder: self.data[data.folder].keep(run, data.step) for data in self.plan.data})

    def sizes(self) -> Iterator[tuple[str, int]]:
        """The bytes that steps will need. A pretraining deletes each run's checkpoints, and checks their room then."""
        for arm in self.plan.arms:
            if arm.start:
                yield arm.start, total_bytes(self.models[arm.name][0].tensors)
        for arm in self.plan.trained_arms:
            job, training = self.job(arm), arm.trained
            size = disk_needed(job.start, job.recipe, job.hardware, job.match)
            for trial in training.trials:
                if trial.lr == training.rates[0] or trial.seed == training.seeds[0]:
                    yield trial.folder, total_bytes(job.start.tensors) if arm.size else size

    def announce(self) -> None:
        """Say what became of the data, and where the examples are not what was asked for."""
        for number, data in enumerate(self.data.values()):
            if data.is_generated and not number:
                logger.info("No --data was given, so this trains on %s: one fact to find among distractors.", GENERATED)
            for report, overlap in zip(data.reports, self.held_out.overlaps, strict=False):
                replace(report, overlap=overlap).log(data.index.settings)
            if not number:
                self._announce_held_out(data)
        for note in self.suite.notes if self.suite else ():
            logger.warning("%s", note)

    def _announce_held_out(self, data: Prepared) -> None:
        if any(len(arm.trained.rates) > 1 or arm.trained.saw_held_out for arm in self.plan.trained_arms):
            return
        held_out, enough, most = self.held_out, FEWEST_HELD_OUT, data.index.settings.held_out_examples
        overlap, distinct = sum(held_out.overlaps), len(held_out.distinct())
        if data.has_eval_data and (sampled := held_out.count + overlap) < data.reports[-1].examples:
            logger.info(f"An even sample of {sampled:,} of them is scored. For more, raise `held_out_examples`.")
        if distinct >= enough or not (most or data.has_eval_data):
            return
        if data.has_eval_data or overlap or distinct < held_out.count:
            cure = "Give --eval-data that many examples which are not in the training data"
        elif most < enough:
            cure = f"Add --set held_out_examples={enough}"
        else:
            cure = f"Holding out that many takes {int((enough - 1) / HELD_OUT_SHARE) + 1} examples, or give --eval-data"
        logger.warning(
            f"There are {distinct} distinct held-out examples, which is too few samples to tell whether training "
            f"helped. It takes at least {enough}. {cure}."
        )
