"""Refuses the settings that were given and would have no effect."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError
from diffattn.finetuning.inputs import MOST_SCORED, Inputs
from diffattn.finetuning.recipe import Request
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Effects:
    request: Request
    resumed: bool  # a run that has begun must be able to go on with the command that began it

    def check_model(self, model: Checkpoint, *, matched: bool, has_data: bool, has_eval_data: bool) -> None:
        recipe = self.request.recipe
        given = self.request.given
        idle: dict[str, str] = {}
        if not recipe.method.is_lora:
            names = ("lora_rank", "lora_scale", "lora_dropout", "lora_targets")
            idle |= dict.fromkeys(names, f"`trains: {recipe.trains}` uses no LoRA")
        elif matched:
            idle["lora_rank"] = "--match chooses the ranks"
        if recipe.method.is_lora and recipe.lora_targets == "all" and model.has_experts:
            idle["lora_targets"] = "in a model with experts, LoRA reaches only attention"
        if recipe.method.every_weight:
            idle["token_rows"] = "`trains: full` trains all the rows"
        if recipe.method.is_temperature:
            idle["weight_decay"] = "temperatures are not decayed"
            if recipe.lambda_lr not in (None, recipe.lr):
                idle["lr"] = "`lambda_lr` sets the rate of the temperatures too"
        elif not model.is_differential:
            idle["lambda_lr"] = f"{model.name} has no λ"
        if not (model.is_differential or matched):
            idle["equal_steps"] = f"{model.name} has no twins, and no --match is given"
        if not model.ramps_norm:
            idle["norm_ramp"] = "only a newly converted `paper` model has a norm to ramp in"
        if not model.layout.family.packs:
            idle["pack"] = f"{model.family} would let packed examples see each other"
        if Hardware.detect().ranks == 1:
            idle["sync_each_batch"] = "one process has no gradients to exchange"
        if not has_data:
            idle["epochs"] = "generated data has no passes; give --max-steps"
        elif recipe.max_steps and (given.get("max_steps") != "flag" or given.get("epochs") == "flag"):
            idle["epochs"] = "`max_steps` sets the length of the run"  # but a flag may beat the recipe file
        if has_eval_data and recipe.held_out_examples <= MOST_SCORED:
            idle["held_out_examples"] = "--eval-data is the held-out data"
        elif not recipe.held_out_examples:
            idle["eval_every"] = "no data is held out"
        # A control is meant to get the settings of the run that it matches, so it may have those that it cannot use.
        shared = {"lambda_lr", "norm_ramp"}
        if given.get("lora_rank") == "file":
            shared.add("lora_rank")
        self._refuse(idle, excused=shared if matched else set())

    def check_data(self, inputs: Inputs, *, prompt_is_used_later: bool = False) -> None:
        if not any(report.questions for report in inputs.reports):
            names = ["distractors"] if prompt_is_used_later else ["distractors", "prompt"]
            self._refuse(dict.fromkeys(names, "the data has no rows with a question and passages"))

    def _refuse(self, idle: dict[str, str], excused: Collection[str] = ()) -> None:
        for name, reason in idle.items():
            value: Any = getattr(self.request.recipe, name)
            if name not in self.request.given or not value:  # zero asks for nothing, and gets it
                continue
            message = f"`{name}` has no effect here, because {reason}."
            is_recorded = self.request.given[name] == "record"
            if not (is_recorded or self.resumed or name in excused):
                raise SettingsError(f"{message} Leave it out.")
            is_usual = value == getattr(Recipe, name) or name in ("lambda_lr", "equal_steps")  # as in every record
            if not (is_recorded and is_usual):
                logger.warning("%s", message)
