"""A pretraining as the steps of a run: the data, each trial with its random start, and the reports."""

from dataclasses import dataclass

from diffattn.experiments.pretrain.planning import PretrainingPlan, Trial
from diffattn.experiments.pretrain.prepared import glance
from diffattn.finetuning.job import chosen_defaults
from diffattn.runs.fingerprints import digest_of
from diffattn.runs.store import Run, Step

_DECIDE_THE_DATA = "tokens max_steps vocab_size seq_len pack_len pack prompt distractors max_rows held_out_examples"


@dataclass(frozen=True)
class Steps:
    data: Step
    starts: dict[Trial, Step]
    trials: dict[Trial, Step]
    evaluations: dict[str, Step]  # by size
    report: Step

    @classmethod
    def of(cls, plan: PretrainingPlan, run: Run) -> "Steps":
        shared = {key: value for key, value in plan.settings().items() if key != "seeds"}
        defaults = chosen_defaults(plan.recipe.outcome_settings(), run) | {"lr": None}
        defaults["keep_checkpoints"] = None if "keep_checkpoints" in plan.request.given else 0  # once it is finished
        configs = [size.digest for size in plan.sizes]
        data = _data_step(plan, defaults)
        starts = {}
        trials = {}
        for trial in plan.trials:
            settings = shared | {"lr": trial.lr, "seed": trial.seed}
            inputs = {"settings": settings, "config": configs, "tokenizer": data.inputs["tokenizer"]}
            starts[trial] = Step(f"{trial.name}.start", inputs, is_precious=False)
            trials[trial] = Step(trial.name, inputs, defaults)
        evaluations = {size: Step(plan.at_size(size, "evaluation"), is_precious=False) for size in plan.rates}
        return cls(data, starts, trials, evaluations, Step("report", is_precious=False))

    def in_order(self) -> list[Step]:
        return [self.data, *self.starts.values(), *self.trials.values(), *self.evaluations.values(), self.report]


def _data_step(plan: PretrainingPlan, defaults: dict[str, object]) -> Step:
    """It keeps only the defaults that decide it, so that a machine with GPUs can choose the others."""
    options = plan.options
    tokenizer = plan.tokenizer
    keys = _DECIDE_THE_DATA.split()
    if plan.recipe.max_steps:  # only the tokens of these steps are prepared
        keys.append("batch_size")
    inputs = {
        "settings": {key: plan.settings()[key] for key in keys},
        "tokenizer": tokenizer and digest_of([tokenizer.get_vocab(), tokenizer.chat_template]),
        "data": [*glance(options), str(options.columns), options.documents is not None],
    }
    return Step("data", inputs, {key: value for key, value in defaults.items() if key in keys})
