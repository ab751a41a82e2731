"""The plan of `evaluate`. A model's role is what the user says, or else what the models' records show."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

from diffattn.errors import SettingsError
from diffattn.planning.arms import CONTROL, SOURCE
from diffattn.planning.resolved import Resolved, Situation
from diffattn.planning.scoring import choose_tasks, stored_defaults, with_scoring
from diffattn.runs.fingerprints import with_tokenizer
from diffattn.runs.plan import Arm, Comparison, Origin, Plan, Role
from diffattn.weights.loaded import Loaded
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import identity_of, listed, open_several, short_names
from diffattn_settings.commands import Evaluate

logger = logging.getLogger(__name__)

_OF_A_FAIR_CONTROL = ("batch_size", "kl_weight")  # of the recipe, besides the data and the steps


@dataclass(frozen=True)
class Given:
    """The models by arm. The first arm is the baseline."""

    arms: dict[str, list[Checkpoint]]
    told: frozenset[str]  # the arms that the user has named

    @property
    def models(self) -> list[Checkpoint]:
        return [model for models in self.arms.values() for model in models]


def open_arms(options: Evaluate) -> Given:
    named = _named(options)
    with_names = [model for models in named.values() for model in models]
    if len(set(map(identity_of, with_names))) < len(with_names):
        raise SettingsError("One model is given twice among the arms. Leave one out.")
    baseline = None if isinstance(options.baseline, str) and options.baseline in named else options.baseline
    others = [] if isinstance(options.models, Mapping | None) else listed(options.models)
    given = {identity_of(model): model for model in [*with_names, baseline, *others] if model is not None}
    opened = open_several(list(given.values()), options.tokenizer, options.base)
    for model in opened:
        if options.load_in_4bit and isinstance(model, Loaded):
            raise SettingsError(f"load_in_4bit applies to folders and Hub ids, and {model.name} is measured as it is.")

    remaining = iter(opened)
    arms = {name: list(islice(remaining, len(models))) for name, models in named.items()}
    unnamed = list(remaining)
    for name, model in zip(short_names(unnamed) if unnamed else [], unnamed, strict=True):
        if name in arms:
            raise SettingsError(f"An arm and a model are both called {name}. Give the model an --arm too.")
        arms[name] = [model]
    first = options.baseline if baseline is None else None
    if baseline is not None:
        model = opened[list(given).index(identity_of(baseline))]
        first = next(name for name, models in arms.items() if any(model is own for own in models))
    first = first or (SOURCE if SOURCE in named else next(iter(arms)))
    return Given({str(first): arms[str(first)]} | arms, frozenset(named))


def _named(options: Evaluate) -> dict[str, list[Any]]:
    named = options.models if isinstance(options.models, Mapping) else {}
    arms = {str(name): listed(models) for name, models in named.items()}
    for text in listed(options.arm or []):
        name, _, models = os.fspath(text).partition("=")
        arms.setdefault(name, []).extend([models] if os.path.exists(models) else filter(None, models.split(",")))
    for name, models in arms.items():
        if not (name.strip() and models) or "," in name:
            raise SettingsError(f"An arm takes a name and its models, as in --arm control=seed0,seed1; not {name!r}.")
    return arms


def resolve_evaluate(options: Evaluate, given: Given, situation: Situation) -> Resolved:
    controls, sources = _controls(given), _sources(given)
    roles = {name: _role(name, given, controls, sources) for name in given.arms}
    baseline = next(iter(given.arms))
    deciding = _deciding(given, roles, controls, sources, baseline if options.baseline is not None else None)
    with_sources = [(name, other) for name in roles for other in roles if roles[other] == "source" != roles[name]]
    others = [*((name, baseline) for name in roles if name != baseline), *with_sources]
    pairs = dict.fromkeys([*deciding, *(pair for pair in others if pair[::-1] not in [*deciding, *with_sources])])
    comparisons = [Comparison(*pair, decides=pair in deciding) for pair in pairs]

    @cache
    def hashed() -> Plan:
        """This reads all the weights, so a new run checks its other input first."""
        hashes = situation.ranks.first(lambda: {name: list(map(with_tokenizer, given.arms[name])) for name in roles})
        arms = [Arm(name, role, [Origin(name, own) for own in hashes[name]]) for name, role in roles.items()]
        return Plan("evaluate", arms, comparisons=comparisons)

    defaults = stored_defaults(hashed(), situation.stored) if situation.stored.arms else {}
    suite = choose_tasks(given.models, options, defaults=defaults)
    suite.settings.reading.check_all_was_used()
    if not any(task.name == "qa" for task in suite.tasks) and "qa" not in suite.overlap:
        for name in ("distractors",) if suite.test else ("distractors", "prompt"):
            if getattr(options, name):
                logger.warning("--%s has no effect without the qa task.", name)
    plan = with_scoring(hashed(), suite, given.models, options, situation.stored)
    return Resolved(plan, given.arms, suite=suite)


def _has_two_maps(models: list[Checkpoint]) -> bool:
    return models[0].is_differential or models[0].is_diffllama


def _controls(given: Given) -> dict[str, list[str]]:
    """For each differential arm that has any."""
    retrofits = [name for name, models in given.arms.items() if _has_two_maps(models)]
    if CONTROL in given.told:
        rivals = [
            name for name in retrofits or given.arms if name != CONTROL and (name != SOURCE or name not in given.told)
        ]
        return {name: [CONTROL] for name in rivals}
    found = {
        name: [other for other, models in given.arms.items() if _is_control(models[0], given.arms[name][0])]
        for name in retrofits
    }
    return {name: controls for name, controls in found.items() if controls}


def _is_control(model: Checkpoint, retrofit: Checkpoint) -> bool:
    """A plain model that was made from the same source by the same trainings. A collapse or an export is none."""
    was_always_plain = not _has_two_maps([model]) and all(entry["command"] != "convert" for entry in model.history)
    has_known_data = "data" in (model.last_finetune or {}) and model.history[-1] is model.last_finetune
    if not (was_always_plain and has_known_data):
        return False
    is_trained_alike = list(map(_as_trained, model.trainings)) == list(map(_as_trained, retrofit.trainings))
    return is_trained_alike and model.source == retrofit.source


def _as_trained(entry: dict[str, Any]) -> list[Any]:
    data = [source.get("fingerprint") for source in entry.get("data", [])]
    recipe = [entry.get("recipe", {}).get(name) for name in _OF_A_FAIR_CONTROL]
    return [entry["command"], entry.get("repo_id"), data, entry.get("data_weights"), entry.get("steps"), recipe]


def _sources(given: Given) -> dict[str, list[str]]:
    """For each arm, those from which it was made."""
    if SOURCE in given.told:
        return {name: [SOURCE] * (name != SOURCE) for name in given.arms}
    return {
        name: [other for other, models in given.arms.items() if _is_made_from(own[0], models[0])]
        for name, own in given.arms.items()
    }


def _is_made_from(model: Checkpoint, earlier: Checkpoint) -> bool:
    is_older = len(earlier.trainings) < len(model.trainings) or (model.history and not earlier.history)
    return (
        bool(is_older) and model.history[: len(earlier.history)] == earlier.history and model.source == earlier.source
    )


def _role(name: str, given: Given, controls: dict[str, list[str]], sources: dict[str, list[str]]) -> Role:
    if any(name in own for own in controls.values()):
        return "control"
    if name not in controls and any(name in own for own in sources.values()):
        return "source"
    return "retrofit" if _has_two_maps(given.arms[name]) else "other"


def _deciding(
    given: Given, roles: dict[str, Role], controls: dict[str, list[str]], sources: dict[str, list[str]], baseline: Any
) -> list[tuple[str, str]]:
    """A retrofit is judged against its control, or else against the baseline that the user named, or its source."""
    if controls:
        return [(name, control) for name, own in controls.items() for control in own]
    plain = [name for name, models in given.arms.items() if not _has_two_maps(models)]
    judged = [name for name in roles if roles[name] == "retrofit"] if plain else []
    pairs = []
    for name in judged or [name for name in roles if roles[name] != "source"]:
        rivals = plain if judged else list(roles)
        own = [other for other in rivals if other in sources[name]]
        against = [baseline] if baseline in rivals else own or (rivals if judged else rivals[:1])
        pairs += [(name, other) for other in against if other != name]
    first, *others = roles
    return pairs or [(name, first) for name in others]
