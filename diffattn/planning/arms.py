"""The arms that a command trains: what the user asked for, what a stored plan has decided, and their controls."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import product
from typing import Any, Literal

from diffattn.core.interface import read_list
from diffattn.errors import SettingsError
from diffattn.planning.requests import Request, read_request
from diffattn.runs.fingerprints import changes
from diffattn.runs.plan import Arm, Origin, Plan, TrainingPlan, Trial
from diffattn.runs.state import FOLDER_NAME
from diffattn.weights.recipe import Recipe
from diffattn_settings.commands import Comparing, Converting
from diffattn_settings.values import Positive

SOURCE, CONTROL, RETROFIT = "source", "control", "retrofit"
MAX_RUNS = 1000

_OF_CONVERSION = tuple(setting.name for setting in fields(Converting) if setting.name != "verify")
_OF_ALL_ARMS = ("seed", "prompt", "held_out_examples")  # they decide the examples on which the arms are compared
_NOT_IN_A_CONTROL = ("lambda_lr", "norm_ramp")
_RESERVED = re.compile(r"source|report|checkpoints|(control|converted|data)(-.*)?|.*\.(start)?", re.IGNORECASE)


@dataclass(frozen=True)
class AskedArm:
    """An arm as the user gave it."""

    name: str
    request: Request
    rates: list[float] = field(default_factory=list)  # none if the default is to serve
    conversion: dict[str, Any] = field(default_factory=dict)  # settings of `Converting`
    has_recipe: bool = True  # by name or as a file


def read_arms(options: Comparing, variants: Sequence[str], known: Sequence[str], recipe: Any) -> list[AskedArm]:
    """Those of `arms`, or else one for each of `variants`. `recipe` is the command's own."""
    if options.arms is None:
        named: Mapping[Any, Any] = {variant: {"variant": variant} for variant in variants} or {RETROFIT: {}}
    elif len(variants) > 1:
        raise SettingsError("`arms` and several variants both name the arms. Give each arm its `variant`.")
    else:
        named = _checked(options.arms)
    arms = []
    for name, settings in named.items():
        own = {str(key).replace("-", "_"): value for key, value in (settings or {}).items()}
        if shared := own.keys() & set(_OF_ALL_ARMS):
            raise SettingsError(f"The arms are compared on the same examples, so {name} cannot set `{min(shared)}`.")
        conversion = {"variant": variants[0]} if variants else {}
        conversion |= {key: own.pop(key) for key in _OF_CONVERSION if key in own}
        if conversion.get("variant") not in (None, *known):
            raise SettingsError(f"The `variant` of the arm {name} must be one of {', '.join(known)}.")
        given_rates, own_recipe = own.pop("lr", options.lr), own.pop("recipe", None)
        rates = [] if given_rates is None else sorted(read_list(given_rates, Positive, "--lr", "numbers above 0"))
        request = read_request(own_recipe or recipe, options.settings, own | ({"lr": rates[0]} if rates else {}))
        has_recipe = (own_recipe or getattr(options, "recipe", None)) is not None
        arms.append(AskedArm(name, request, rates, conversion, has_recipe))
    return arms


def read_variants(given: Any, known: Sequence[str]) -> list[str]:
    return [] if given is None else read_list(given, Literal[*known], "--variant", f"some of {', '.join(known)}")


def _checked(arms: Any) -> Mapping[str, Any]:
    if not (isinstance(arms, Mapping) and arms and all(isinstance(own, Mapping | None) for own in arms.values())):
        raise SettingsError("`arms` takes names with their settings, as in `late: {layers: 20-29}`.")
    for name in arms:
        if not (isinstance(name, str) and re.fullmatch(FOLDER_NAME, name) and len(name) <= 64):
            raise SettingsError(f"An arm names a folder, so use up to 64 letters, digits or dashes; not {name!r:.80}.")
        if _RESERVED.fullmatch(name):
            raise SettingsError(f"The run needs the name {name} for itself. Give that arm another.")
    return arms


def check_count(options: Comparing, arms: Sequence[AskedArm], sizes: int = 1) -> None:
    runs = sizes * sum(max(len(arm.rates), 1) + options.seeds - 1 for arm in arms)
    if not 1 <= options.seeds <= 2**32 - arms[0].request.recipe.seed or runs > MAX_RUNS:
        raise SettingsError(f"--seeds must be at least 1, and one command makes at most {MAX_RUNS:,} runs.")


def earlier_arm(stored: Plan, name: str, kind: str) -> Arm | None:
    """The only retrofit of a run is named after its variant once there are others."""
    names = (kind, RETROFIT) if name in (kind, RETROFIT) else (name,)
    return next((arm for arm in stored.trained_arms if arm.name in names and arm.kind == kind), None)


def standing(earlier: Arm, asked: AskedArm, origin: Origin, settings: dict[str, Any]) -> TrainingPlan | None:
    """Its training, if the user asks for the same again. `settings` are some of those by which the start is made."""
    training, given = earlier.trained, given_settings(asked)
    old = earlier.changes | training.recipe.outcome_settings() | {"lr": given.get("lr")}
    hashes = [(getattr(earlier.origins[0], key), getattr(origin, key)) for key in ("fingerprint", "tokenizer")]
    is_same = (
        training.given <= given.keys()
        and not changes({"settings": old}, {"settings": settings | given})
        and not (asked.rates and set(asked.rates).isdisjoint(training.rates))
        and all(then == now for then, now in hashes if then and now)
    )
    return training if is_same else None


def given_settings(asked: AskedArm) -> dict[str, Any]:
    settings = asked.request.recipe.outcome_settings()
    return {name: value for name, value in settings.items() if name in asked.request.given}


def as_begun(asked: AskedArm, training: TrainingPlan | None) -> Recipe:
    """With the defaults that its training began with, since they differ among machines and releases."""
    stored = training.recipe.outcome_settings() if training else {}
    return replace(asked.request.recipe, **{k: v for k, v in stored.items() if k not in asked.request.given})


def trials_of(stem: str, rates: Sequence[float], seeds: Sequence[int], earlier: Arm | None) -> list[Trial]:
    """A folder's name leaves out what all have alike. A trial that was planned before keeps its folder."""
    folders = {(trial.lr, trial.seed): trial.folder for trial in earlier.trained.trials} if earlier else {}
    trials = []
    for lr, seed in product(rates, seeds):
        name = stem + f"-lr{lr}" * (len(rates) > 1) + f"-seed{seed}" * (len(seeds) > 1)
        trials.append(Trial(lr, seed, folders.get((lr, seed), name)))
    return trials


def controls_for(arms: Sequence[Arm], control_of: Callable[[Arm], Arm], stored: Plan) -> dict[str, Arm]:
    """The control of each arm, by the arm's name. `control_of` gives the one that would match an arm exactly.

    Arms share a control if they have one objective, data and schedule. It matches the one that trains the most
    parameters, unless a control that has begun is large enough. Then an arm keeps the smallest such one.
    """
    exact = {arm.name: control_of(arm) for arm in arms}
    begun = {name: _among(stored.trained_arms, control) for name, control in exact.items()}
    names = {earlier.name for earlier in begun.values() if earlier}
    controls: dict[str, Arm] = {}
    by_anchor: dict[str, Arm] = {}
    for arm in arms:
        able = [o.name for o in arms if _kind(o) == _kind(arm) and _budget(exact[o.name]) >= _budget(exact[arm.name])]
        budgets = {name: _budget(exact[name]) for name in able}
        largest = max(budgets, key=budgets.__getitem__)
        anchor = min((name for name in able if begun[name]), key=budgets.__getitem__, default=largest)
        if anchor not in by_anchor:
            control, earlier = exact[anchor], begun[anchor]
            name = earlier.name if earlier else control.name
            if not earlier and name in names:
                name += "-" + anchor.removeprefix(control.name.removesuffix(CONTROL))
            names.add(name)
            training = control.trained
            trials = trials_of(name, training.rates, training.seeds, earlier or earlier_arm(stored, name, CONTROL))
            by_anchor[anchor] = replace(control, name=name, training=replace(training, trials=trials))
        controls[arm.name] = by_anchor[anchor]
    return controls


def distinct(arms: Iterable[Arm]) -> list[Arm]:
    return list({arm.name: arm for arm in arms}.values())


def check_folders(plan: Plan) -> None:
    """Some disks do not tell capitals from small letters."""
    names = [step.name.casefold() for step in plan.steps()]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise SettingsError(f"Two models would be written to the folder {twice}. Rename an arm.")


def _kind(arm: Arm) -> tuple[Any, ...]:
    settings = arm.trained.recipe.outcome_settings() | dict.fromkeys(_NOT_IN_A_CONTROL)
    return arm.size, arm.trained.data, arm.trained.rates, settings


def _budget(control: Arm) -> int:
    return control.trained.match.parameters if control.trained.match else 0


def _among(stored: Sequence[Arm], control: Arm) -> Arm | None:
    """The stored control that is trained as this one would be, whatever their rates and seeds."""

    def described(arm: Arm) -> tuple[Any, ...]:
        settings = arm.trained.recipe.outcome_settings() | {"lr": None, "seed": None}
        return arm.role, arm.name.partition(CONTROL)[0], _budget(arm), settings

    same = [arm for arm in stored if described(arm) == described(control)]
    return next((arm for arm in same if not set(arm.trained.rates).isdisjoint(control.trained.rates)), None)
