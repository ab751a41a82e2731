"""Checks a pretraining and lays out its runs, before any data is read."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from diffattn.core.families import DIFFLLAMA
from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError
from diffattn.experiments.experiment import CONTROL, Arm, Trial, read_rates, read_seeds, read_variants
from diffattn.experiments.pretrain.configs import Size, read_sizes
from diffattn.experiments.pretrain.models import equal_models
from diffattn.experiments.pretrain.prepared import glance
from diffattn.experiments.pretrain.vocabulary import given_tokenizer, vocabulary_settings
from diffattn.finetuning.defaults import FOR_SPEED, complete, quickest
from diffattn.finetuning.effects import Effects
from diffattn.finetuning.job import chosen_defaults
from diffattn.finetuning.planning import data_names, data_of
from diffattn.finetuning.recipe import Request, read_request
from diffattn.finetuning.refusals import check_can_run, check_length, check_recipe_fits
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.runs.fingerprints import digest_of
from diffattn.runs.store import Run, Step
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe
from diffattn.weights.tensors import total_bytes
from diffattn_settings.commands import Pretrain

_DATA = "data"  # the name of its step
_DEFAULT_VARIANT = "v2"
_DEFAULTS: dict[str, Any] = {
    "trains": "full",
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
    "kl_weight": 0.0,
    "held_out_examples": 512,
}
_DECIDE_THE_DATA = "tokens max_steps vocab_size seq_len pack_len pack prompt distractors max_rows held_out_examples"
_RATE_BY_WIDTH = 0.5


@dataclass(frozen=True)
class PretrainingPlan:
    options: Pretrain
    request: Request
    recipe: Recipe  # without what differs among the trials, and without the steps unless they were given
    sizes: list[Size]
    names: list[str]  # of the arms at each size, with the control last
    tokens: int | None
    tokenizer: Any | None  # None if it is yet to be made

    def models(self, size: Size, tokenizer: Any | None) -> dict[str, Checkpoint]:
        changes = vocabulary_settings(tokenizer, self.options, size)
        if size.location is None and self.recipe.seq_len:  # a named size has no context of its own
            changes["max_position_embeddings"] = self.recipe.seq_len
        models = equal_models(size, self.names, changes)
        lineage = digest_of([size.digest, data_names(self.options)])
        return {name: replace(model, lineage=lineage, given_tokenizer=tokenizer) for name, model in models.items()}

    def arms(self, tokenizer: Any | None, steps: int = 1) -> list[Arm]:
        by_steps: dict[str, Any] = {"log_every": max(steps // 100, 1), "eval_every": math.ceil(steps / 20)}
        by_steps = {name: value for name, value in by_steps.items() if name not in self.request.given}
        recipe = replace(self.recipe, max_steps=steps, token_rows=[], **by_steps)
        seeds = read_seeds(self.options, recipe.seed, len(self.names) * len(self.sizes))
        free = frozenset(name for name in FOR_SPEED if getattr(self.request.recipe, name) is None)
        arms = []
        for size in self.sizes:
            models = self.models(size, tokenizer)
            width = models[self.names[0]].text_config.hidden_size
            rates = read_rates(self.options.lr) or [recipe.lr or float(f"{_RATE_BY_WIDTH / width:.2g}")]
            fitted = quickest(recipe, list(models.values()), Hardware.detect(), free)
            prefix = f"{size.name}-" if len(self.sizes) > 1 else ""
            for name, model in models.items():
                control = prefix + CONTROL if name != CONTROL and CONTROL in models else None
                facts = {"size": size.name, "arm": name}
                arms.append(
                    Arm(prefix + name, [prefix + name], model, fitted, rates, seeds, control, free, facts=facts)
                )
        return arms

    def steps(self, arms: list[Arm], run: Run) -> tuple[Step, dict[Trial, Step]]:
        """That of the data, and the trials'. The data keeps just its own defaults, so a GPU may choose the rest."""
        options, tokenizer = self.options, self.tokenizer
        settings = self.recipe.outcome_settings()
        defaults = chosen_defaults(settings, run) | {"lr": None}
        defaults["keep_checkpoints"] = None if "keep_checkpoints" in self.request.given else 0  # once it is finished
        settings |= {"arms": self.names, "tokens": self.tokens, "vocab_size": options.vocab_size}
        shared = {"tokenizer": tokenizer and digest_of([tokenizer.get_vocab(), tokenizer.chat_template])}
        usual = Step("", shared | {"settings": settings, "config": [size.digest for size in self.sizes]}, defaults)

        keys = _DECIDE_THE_DATA.split()
        if self.recipe.max_steps:  # only the tokens of these steps are prepared
            keys.append("batch_size")
        read = [*glance(options, run.root / _DATA), str(options.columns), options.documents is not None]
        inputs = shared | {"settings": {key: settings[key] for key in keys}, "data": read}
        data = Step(_DATA, inputs, {key: value for key, value in defaults.items() if key in keys})
        trials: dict[Trial, Step] = {}
        for arm in arms:
            trials |= arm.steps(replace(usual, size=total_bytes(arm.model.tensors) * (not options.prepare_only)), run)
        return data, trials


def read_recipe(options: Pretrain) -> Request:
    request = read_request(options.recipe, options.settings)
    recipe = replace(request.recipe, **{k: v for k, v in _DEFAULTS.items() if k not in request.given})
    if not recipe.method.every_weight:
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
    variants = (sizes[0].variant or _DEFAULT_VARIANT) if options.variant is None else options.variant
    names = read_variants(variants, [*VARIANTS, DIFFLLAMA]) + [CONTROL] * options.control
    recipe = request.recipe.or_saved(saved)
    tokenizer = given_tokenizer(options, sizes[0])
    plan = PretrainingPlan(options, request, recipe, sizes, names, _tokens(options.tokens), tokenizer)
    models = [model for size in sizes for model in plan.models(size, tokenizer).values()]

    shortest = min(models, key=lambda model: model.context)
    Effects(request, resumed=bool(saved)).check_model(
        shortest, matched=False, has_data=True, has_eval_data=bool(held_out)
    )
    per_pass = (recipe.micro_batch_size or 1) * hardware.ranks
    batch_size = recipe.batch_size or per_pass * math.ceil((8 if hardware.on_cpu else 128) / per_pass)
    pack_len = recipe.pack_len or recipe.seq_len or min(512 if hardware.on_cpu else 2048, shortest.context)
    # A random start has no copies whose steps would add up.
    filled = recipe.filled_in({"batch_size": batch_size, "pack_len": pack_len, "equal_steps": False})
    completed = complete(filled, shortest, hardware, generated=False)
    for model in models:
        check_recipe_fits(completed, model)
        check_can_run(completed, model, hardware)
    check_length((plan.tokens or 0) / completed.seq_len / batch_size, batch_size)
    return replace(plan, recipe=replace(completed, lr=recipe.lr, lambda_lr=recipe.lambda_lr))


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
