"""What a plain-attention control has to copy from the run that it is compared with."""

import logging
import math
import os
import re
from dataclasses import replace
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model_state_dict

from diffattn.errors import SettingsError
from diffattn.finetuning.trainable import lora_config
from diffattn.modeling_diff.diff_mix import TWIN_NAME
from diffattn.runs.plan import Match
from diffattn.weights.adapters import read_adapter
from diffattn.weights.json_files import read_object
from diffattn.weights.loaded import Loaded
from diffattn.weights.location import ADAPTER_CONFIG_FILE, locate
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import is_merged_into_parent, open_model
from diffattn.weights.recipe import Recipe
from diffattn.weights.trained import is_small

logger = logging.getLogger(__name__)

_TWIN = f".{TWIN_NAME}."


def match_of(model: Checkpoint, parameters: int, lora_rank: int) -> Match:
    twinned = frozenset(name.replace(_TWIN, ".") for name in model.tensors if _TWIN in name)
    return Match(parameters, twinned, lora_rank)


def read_match(output: str | os.PathLike[str]) -> Match:
    location = locate(output)
    if ADAPTER_CONFIG_FILE in location.files and not is_merged_into_parent(location.folder.resolve()):
        sizes = {name: math.prod(tensor.shape) for name, tensor in read_adapter(location).items()}
        return _of_adapter(read_object(location.folder / ADAPTER_CONFIG_FILE), sizes, location.name)
    model = open_model(output, download=False)
    run = model.last_finetune or {}
    if "trained_parameters" not in run:
        raise SettingsError(f"--match needs an adapter or an output of `diffattn finetune`, and {model.name} is none.")
    return match_of(model, run["trained_parameters"], run["recipe"]["lora_rank"])


def _of_adapter(settings: dict[str, Any], sizes: dict[str, int], adapter: str) -> Match:
    """One that another trainer made. `sizes` are those of its tensors."""
    adapted = {name.partition(".lora_")[0] for name in sizes if ".lora_A." in name}
    targets = frozenset(re.sub(r".*?\.\d+\.", "", name, count=1).replace(_TWIN, ".") for name in adapted)
    if settings.get("peft_type") != "LORA" or not targets:
        raise SettingsError(f"--match takes a LoRA adapter, and {adapter} is of another kind.")
    counted = {name for name in sizes if is_small(name) or name.partition(".lora_")[0] in adapted}
    if settings.get("modules_to_save") and (others := sizes.keys() - counted):
        logger.warning("%s also holds %s, which the control does not train.", adapter, min(others))
    rank = settings["r"]
    alpha = settings["lora_alpha"] * (math.sqrt(rank) if settings.get("use_rslora") else 1)
    return Match(sum(sizes[name] for name in counted), frozenset(), rank, targets, alpha)


def matched_lora(source: Any, tuned: Any) -> LoraConfig:
    """The LoRA for a control of `tuned`, with as many parameters, the same modules and the same alpha.

    `source` is the plain model, or its folder or Hub id. `tuned` is a `PeftModel`, even before its training, or the
    folder of an adapter or of `finetune`.
    """
    plain = open_model(source, download=False) if isinstance(source, str | os.PathLike) else Loaded.of(source)
    if isinstance(tuned, PeftModel):
        settings = tuned.active_peft_config.to_dict()
        state = get_peft_model_state_dict(tuned, adapter_name=tuned.active_adapter, save_embedding_layers=False)
        match = _of_adapter(settings, {name: tensor.numel() for name, tensor in state.items()}, "The tuned model")
    else:
        match, folder = read_match(tuned), locate(tuned).folder
        is_adapter = (folder / ADAPTER_CONFIG_FILE).is_file()
        settings = (
            read_object(folder / ADAPTER_CONFIG_FILE) if is_adapter else open_model(tuned).trainings[-1]["recipe"]
        )
    shared = {name: settings[name] for name in ("lora_dropout", "lora_scale", "lora_targets") if name in settings}
    config = lora_config(plain, Recipe(equal_steps=settings.get("equal_steps", True), **shared), match)
    return replace(config, task_type="SEQ_CLS" if plain.is_classifier else settings.get("task_type", config.task_type))


def check_match(match: Match, recipe: Recipe, control: Checkpoint) -> None:
    if not recipe.method.needs_match:
        raise SettingsError(
            f"--match has no effect with `trains: {recipe.trains}`, which trains the same tensors in every model. "
            "It needs the lora, qlora or second-map recipe."
        )
    modules = {control.layout.within_layer(name) for name, _ in control.layout.model.named_modules()}
    if others := match.targets - modules:
        logger.warning("The control has no adapter on %s, and higher ranks instead.", ", ".join(sorted(others)))
    if recipe.method.only_twins and (control.is_differential or not match.twinned):
        raise SettingsError("With the second-map recipe, --match names a converted model, and MODEL is its source.")
    if recipe.method.only_twins and not match.twinned <= control.tensors.keys():
        raise SettingsError(
            f"A control for the second-map recipe trains the query and key projections alone, and {control.name} "
            "does not hold them as tensors of their own. Use the attention or lora recipe."
        )
