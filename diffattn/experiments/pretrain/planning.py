"""Checks a pretraining and lays out its runs, before any data is read."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError
from diffattn.experiments.pretrain.arms import ARMS, CONTROL, DEFAULT_VARIANT, Arm, arms_of
from diffattn.experiments.pretrain.configs import Size, read_sizes
from diffattn.experiments.pretrain.vocabulary import given_tokenizer, vocabulary_settings
from diffattn.finetuning.defaults import complete
from diffattn.finetuning.effects import Effects
from diffattn.finetuning.memory import estimate_memory
from diffattn.finetuning.planning import data_names, data_of
from diffattn.finetuning.recipe import Recipe, Request, read_request
from diffattn.finetuning.refusals import check_can_run, check_length, check_recipe_fits
from diffattn.runs.fingerprints import digest_of
from diffattn_settings.commands import Pretrain
from diffattn_settings.values import Positive, parse

MAX_RUNS = 1000
_DEFAULTS: dict[str, Any] = {
    "trains": "full",
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
    "kl_weight": 0.0,
    "held_out_examples": 512,
}
_RATE_BY_WIDTH = 0.5
_USABLE = 0.7  # of a device's memory
_TOKENS_AT_ONCE = 32_768  # more would be no quicker


@dataclass(frozen=True)
class Trial:
    """The training of one model."""

    size: str
    arm: str
    lr: float
    seed: int
    name: str  # of its folder. It leaves out whatever all runs share.


@dataclass(frozen=True)
class PretrainingPlan:
    options: Pretrain
    request: Request
    recipe: Recipe  # without what differs among the trials, and without the steps unless they were given
    hardware: Hardware
    sizes: list[Size]
    names: list[str]  # of the arms, with the control last
    rates: dict[str, list[float]]  # by size
    tokens: int | None
    tokenizer: Any | None  # None if it is yet to be made

    @property
    def seeds(self) -> range:
        return range(self.recipe.seed, self.recipe.seed + self.options.seeds)

    def arms(self, tokenizer: Any | None) -> dict[str, list[Arm]]:
        """By size."""
        found = {}
        for size in self.sizes:
            changes = vocabulary_settings(tokenizer, self.options, size)
            if size.is_named and self.recipe.seq_len:
                changes["max_position_embeddings"] = self.recipe.seq_len
            found[size.name] = arms_of(size, self.names, changes)
            source = {"repo_id": None, "revision": None, "hash": digest_of([size.digest, data_names(self.options)])}
            for arm in found[size.name]:
                arm.model.source = source
                arm.model.tokenizer = tokenizer
        return found

    def trial(self, size: str, arm: str, lr: float, seed: int) -> Trial:
        name = self.at_size(size, arm)
        if len(self.rates[size]) > 1:
            name += f"-lr{lr}"
        if len(self.seeds) > 1:
            name += f"-seed{seed}"
        return Trial(size, arm, lr, seed, name)

    def at_size(self, size: str, name: str) -> str:
        return f"{size}-{name}" if len(self.sizes) > 1 else name

    @property
    def trials(self) -> list[Trial]:
        """All that may be made. Which are depends on the best rates."""
        return [
            self.trial(size, arm, lr, seed)
            for size, rates in self.rates.items()
            for arm, lr, seed in product(self.names, rates, self.seeds)
        ]

    def count_runs(self, size: str) -> int:
        """Of each arm. The first seed tries every rate, and the others take the best."""
        return len(self.rates[size]) + len(self.seeds) - 1

    def recipe_of(self, trial: Trial, arms: list[Arm], steps: int) -> Recipe:
        given = self.request.given
        by_steps: dict[str, Any] = {"log_every": max(steps // 100, 1), "eval_every": math.ceil(steps / 20)}
        recipe = replace(self.recipe, **{name: value for name, value in by_steps.items() if name not in given})
        recipe = replace(recipe, lr=trial.lr, lambda_lr=recipe.lambda_lr or trial.lr, seed=trial.seed, max_steps=steps)
        return self._quickest(replace(recipe, token_rows=[]), arms)

    def _quickest(self, recipe: Recipe, arms: list[Arm]) -> Recipe:
        """The most sequences at once with which every arm fits, and without recomputation if possible."""
        share = recipe.batch_size // self.hardware.ranks
        counts = [n for n in range(max(_TOKENS_AT_ONCE // recipe.seq_len, 1), 0, -1) if share % n == 0]
        if "micro_batch_size" in self.request.given:
            counts = [recipe.micro_batch_size]
        choices = [recipe.gradient_checkpointing] if "gradient_checkpointing" in self.request.given else [False, True]
        for recomputes, count in product(choices, counts):
            recipe = replace(recipe, gradient_checkpointing=recomputes, micro_batch_size=count)
            peak = max(estimate_memory(arm.model, recipe, self.hardware).peak for arm in arms)
            if peak <= _USABLE * self.hardware.memory:
                break
        return recipe

    def settings(self) -> dict[str, Any]:
        """What decides the weights, apart from the configs and the data."""
        own = {"arms": self.names, "seeds": len(self.seeds), "tokens": self.tokens, "lr": list(self.rates.values())}
        return self.recipe.outcome_settings() | own | {"vocab_size": self.options.vocab_size}


def read_recipe(options: Pretrain) -> Request:
    request = read_request(options.recipe, options.settings)
    recipe = replace(request.recipe, **{k: v for k, v in _DEFAULTS.items() if k not in request.given})
    if recipe.trains != "full":
        raise SettingsError(f"Pretraining trains every weight, so it cannot take `trains: {recipe.trains}`.")
    if recipe.kl_weight:
        raise SettingsError("`kl_weight` would hold the model to its random start. Leave it out.")
    for name in ("epochs", "max_steps"):
        if options.tokens is not None and name in request.given:
            raise SettingsError(f"--tokens and `{name}` both set the length of a run. Give one of them.")
    return replace(request, recipe=recipe)


def plan_pretraining(options: Pretrain, request: Request, saved: dict[str, Any]) -> PretrainingPlan:
    """`saved` has the defaults of the run to go on with, if any."""
    sizes = read_sizes(options.config, options.revision)
    hardware = Hardware.detect()
    sources, held_out = data_of(options)
    if not sources and not options.dry_run:
        raise SettingsError("Pretraining needs --data: a file, a folder or a Hub data set.")
    if not (request.recipe.held_out_examples or held_out):
        raise SettingsError("The report needs held-out data. Give --eval-data, or leave `held_out_examples` out.")
    names = _arm_names(options, sizes[0])
    recipe = request.recipe.or_saved(saved)
    tokenizer = given_tokenizer(options, sizes[0])
    plan = PretrainingPlan(options, request, recipe, hardware, sizes, names, {}, _tokens(options.tokens), tokenizer)
    arms = plan.arms(tokenizer)
    models = [arm.model for of_size in arms.values() for arm in of_size]

    shortest = min(models, key=lambda model: model.context)
    Effects(request, resumed=bool(saved)).check_model(
        shortest, matched=False, has_data=True, has_eval_data=bool(held_out)
    )
    per_pass = recipe.micro_batch_size * hardware.ranks
    batch_size = recipe.batch_size or per_pass * math.ceil((8 if hardware.on_cpu else 128) / per_pass)
    if batch_size % per_pass:
        raise SettingsError(
            f"--batch-size ({batch_size}) counts the sequences of a step on all devices, so it must be a multiple of "
            f"--micro-batch-size ({recipe.micro_batch_size}) times the processes ({hardware.ranks})."
        )
    pack_len = recipe.pack_len or recipe.seq_len or min(512 if hardware.on_cpu else 2048, shortest.context)
    # Each trial gets its own rate, and a random start has no copies whose steps would add up.
    filled = recipe.filled_in({"batch_size": batch_size, "pack_len": pack_len, "lr": 1.0, "equal_steps": False})
    completed = complete(filled, shortest, hardware, generated=False)
    for model in models:
        check_recipe_fits(completed, model)
        check_can_run(completed, model, hardware)
    check_length((plan.tokens or 0) / completed.seq_len / batch_size, batch_size)

    rates = {
        name: _rates(options.lr, recipe, of_size[0].model.text_config.hidden_size) for name, of_size in arms.items()
    }
    plan = replace(plan, recipe=replace(completed, lr=recipe.lr, lambda_lr=recipe.lambda_lr), rates=rates)
    if not 1 <= options.seeds <= 2**32 - recipe.seed or len(names) * sum(map(plan.count_runs, rates)) > MAX_RUNS:
        raise SettingsError(f"--seeds must be at least 1, and one command makes at most {MAX_RUNS:,} runs.")
    return plan


def _arm_names(options: Pretrain, size: Size) -> list[str]:
    given = (size.variant or DEFAULT_VARIANT) if options.variant is None else options.variant
    names = list(dict.fromkeys(parse(given, list[str])))
    if not names or set(names) - set(ARMS):
        raise SettingsError(f"--variant takes some of {', '.join(ARMS)}, separated by commas; not {given!r}.")
    return [*names, CONTROL] if options.control else names


def _rates(given: Any, recipe: Recipe, width: int) -> list[float]:
    if given is None:
        return [recipe.lr or float(f"{_RATE_BY_WIDTH / width:.2g}")]
    with suppress(ValueError):
        rates = parse([given] if isinstance(given, int | float) else given, list[Positive])
        if rates:
            return sorted(set(rates))
    raise SettingsError(f"--lr takes numbers above 0, separated by commas; not {given!r}.")


def _tokens(given: int | str | None) -> int | None:
    if given is None:
        return None
    found = re.fullmatch(
        r"(\d{1,3}(?:,\d{3})+|[\d_]{1,24}(?:\.\d+)?(?:e\+?\d{1,2})?) ?([kmbt]?)", str(given).strip().lower()
    )
    number = float(re.sub("[,_]", "", "0" + found[1])) * 1000 ** " kmbt".index(found[2] or " ") if found else 0
    if number < 1:
        raise SettingsError(f"--tokens takes a number such as 2000000, 2M or 10B; not {given!r}.")
    return round(number)
