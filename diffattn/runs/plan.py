"""What a run is. A command resolves its arguments into a `Plan` once, and all that follows only reads it.

A plan is stored with its run and in `results.json`, so it holds no path and none of the user's rows.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from diffattn.runs.fingerprints import Inputs
from diffattn.runs.state import ITSELF
from diffattn.runs.store import Step
from diffattn.weights.recipe import Recipe

Role = Literal["source", "control", "retrofit", "other"]


@dataclass(frozen=True)
class Origin:
    """A model that the user gave, or for `pretrain` a config."""

    name: str
    fingerprint: str | None  # A dry run does not read the weights.
    tokenizer: str | None = None


@dataclass(frozen=True)
class Data:
    """Prepared data. All the arms whose settings give the same tokens share one."""

    folder: str
    settings: dict[str, Any]
    tokenizer: str | None
    fingerprints: list[str]  # of the tokens of each source, so they ignore how a file was saved
    weights: list[float] | None
    is_precious: bool = False  # it may have been brought from another machine, without the raw data
    defaults: dict[str, Any] = field(default_factory=dict)  # of the recipe, that precious data was prepared with

    @property
    def inputs(self) -> Inputs:
        return {"data": self.fingerprints, "data weights": self.weights}

    @property
    def step(self) -> Step:
        inputs = {"settings": self.settings, "tokenizer": self.tokenizer, **self.inputs}
        return Step(self.folder, inputs, self.is_precious)


@dataclass(frozen=True)
class Match:
    """What a control copies from the training that it is compared with."""

    parameters: int  # LoRA's ranks are chosen to train this many
    twinned: frozenset[str] = frozenset()  # for `second-map`, the tensors that the control trains in place of twins
    lora_rank: int = Recipe.lora_rank
    # Of another trainer's adapter: its modules, by their names within a layer, and its alpha.
    targets: frozenset[str] = frozenset()
    alpha: float | None = None


@dataclass(frozen=True)
class Trial:
    """The training of one model."""

    lr: float
    seed: int
    folder: str


@dataclass(frozen=True)
class TrainingPlan:
    """An arm is trained at every rate with its first seed, and at the best rate with the other seeds."""

    recipe: Recipe  # with the first rate and seed. Its settings that only suit a machine may be open.
    given: frozenset[str]  # The other settings were left to their defaults, which a second run reads from here.
    data: str  # the folder of its `Data`
    trials: list[Trial]  # one for every rate and seed, since the best rate is not known yet
    match: Match | None = None
    keeps_checkpoints: bool = True  # once a model is finished
    saw_held_out: bool = False  # It began on another reading of its data, so it may have learned any of it.

    @property
    def rates(self) -> list[float]:
        return sorted({trial.lr for trial in self.trials})

    @property
    def seeds(self) -> list[int]:
        return sorted({trial.seed for trial in self.trials})

    @property
    def runs(self) -> int:
        return len(self.rates) + len(self.seeds) - 1

    def suffix_of(self, trial: Trial) -> str:
        """What tells it from the arm's other trials."""
        return f"-lr{trial.lr:g}" * (len(self.rates) > 1) + f"-seed{trial.seed}" * (len(self.seeds) > 1)

    def recipe_of(self, trial: Trial) -> Recipe:
        return replace(self.recipe, lr=trial.lr, lambda_lr=self.recipe.lambda_lr or trial.lr, seed=trial.seed)


@dataclass(frozen=True)
class Arm:
    """One kind of model in a comparison."""

    name: str
    role: Role
    origins: list[Origin]  # one, or one for each seed if the models were trained elsewhere
    kind: str = ""  # of an arm that is trained in an experiment: its variant, or `control`
    changes: dict[str, Any] = field(default_factory=dict)  # the settings by which its start is made from its origin
    start: str | None = None  # the folder of that start, unless it is the origin itself
    size: str | None = None  # In a pretraining, where each trial starts from random weights of its own.
    training: TrainingPlan | None = None

    @property
    def trained(self) -> TrainingPlan:
        assert self.training is not None, f"{self.name} is not trained in this run"
        return self.training


@dataclass(frozen=True)
class Comparison:
    arm: str
    against: str
    decides: bool = False  # the verdict rests on it


@dataclass(frozen=True)
class Scoring:
    """All that decides the scores of a model."""

    lengths: list[int]
    samples: int
    seed: int
    prompt: str
    distractors: list[int]
    text: str | None
    qa: str | None
    as_is: bool
    dtype: str
    load_in_4bit: bool
    tasks: list[str]
    ablation: bool
    collapse: bool
    examples: dict[str, str]  # a hash for each task
    test: str | None = None  # the name of the rows of the `test` task
    metric: str | None = None  # as the user named it

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("collapse", "examples")}


@dataclass(frozen=True)
class Plan:
    """`finetune` has one arm and no comparison, and the arms of `evaluate` need no training."""

    command: str
    arms: list[Arm]
    data: list[Data] = field(default_factory=list)  # The first one has the held-out examples.
    comparisons: list[Comparison] = field(default_factory=list)
    scoring: Scoring | None = None
    scoring_defaults: dict[str, Any] = field(default_factory=dict)
    measure: str | None = None  # the one that decides, as `task.measure`
    reason: str = ""  # for which it does
    own_measures: list[str] = field(default_factory=list)  # those on the user's data, the most telling first
    data_names: list[str] = field(default_factory=list)
    context_length: int | None = None

    def arm(self, name: str) -> Arm:
        return next(arm for arm in self.arms if arm.name == name)

    def data_of(self, arm: Arm) -> Data:
        return next(data for data in self.data if data.folder == arm.trained.data)

    @property
    def trained_arms(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.training]

    @property
    def deciding(self) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.decides]

    @property
    def has_control(self) -> bool:
        return any(self.arm(comparison.against).role == "control" for comparison in self.deciding)

    @property
    def scored(self) -> Scoring:
        assert self.scoring is not None, f"this {self.command} scores nothing"
        return self.scoring

    # The plan as steps of the store

    def steps(self) -> list[Step]:
        starts, trainings = [self.start_step(arm) for arm in self.arms if arm.start], []
        for arm in self.trained_arms:
            starts += [self.start_step(arm, trial) for trial in arm.trained.trials if arm.size]
            trainings += [self.training_step(arm, trial) for trial in arm.trained.trials]
        shared_once = {step.name: step for step in starts}.values()
        report = [self.report_step] if self.scoring else []
        return [*(data.step for data in self.data), *shared_once, *trainings, *report]

    def start_step(self, arm: Arm, trial: Trial | None = None) -> Step:
        if arm.size and trial:
            return Step(f"{trial.folder}.start", self.training_step(arm, trial).inputs, is_precious=False)
        return Step(str(arm.start), _start_inputs(arm), is_precious=False)

    def training_step(self, arm: Arm, trial: Trial) -> Step:
        match = arm.trained.match
        inputs = _start_inputs(arm) | self.data_of(arm).inputs | {"--match": match and match.parameters}
        inputs["settings"] = arm.changes | arm.trained.recipe_of(trial).outcome_settings()
        if match and match.targets:
            inputs["adapter of --match"] = [sorted(match.targets), match.alpha]
        return Step(trial.folder, inputs)

    @property
    def report_step(self) -> Step:
        """An experiment can always write its report again. The models of `evaluate` may be gone by then."""
        if self.trained_arms:
            return Step("report", is_precious=False)
        settings = {name: value for name, value in self.scored.settings().items() if name != "dtype"}
        models = [[arm.name, origin.fingerprint] for arm in self.arms for origin in arm.origins]
        return Step(ITSELF, {"settings": settings, "models": models, "examples": self.scored.examples})


def _start_inputs(arm: Arm) -> Inputs:
    return {"settings": arm.changes, "model": arm.origins[0].fingerprint, "tokenizer": arm.origins[0].tokenizer}
