"""What a plain-attention control has to copy from the run that it is compared with."""

import os
from dataclasses import dataclass

from diffattn.errors import SettingsError
from diffattn.finetuning.recipe import Recipe
from diffattn.modeling_diff.diff_mix import TWIN_NAME
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model

_TWIN = f".{TWIN_NAME}."


@dataclass(frozen=True)
class Match:
    parameters: int  # LoRA's ranks are chosen to train this many
    twinned: frozenset[str]  # the tensors that have a twin; for `second-map`, the control trains these
    lora_rank: int = Recipe.lora_rank

    @classmethod
    def of(cls, model: Checkpoint, parameters: int, lora_rank: int) -> "Match":
        twinned = frozenset(name.replace(_TWIN, ".") for name in model.tensors if _TWIN in name)
        return cls(parameters, twinned, lora_rank)

    @classmethod
    def read(cls, output: str | os.PathLike[str]) -> "Match":
        model = open_model(output, download=False)
        run = model.last_finetune or {}
        if "trained_parameters" not in run:
            raise SettingsError(f"--match needs an output of `diffattn finetune`, and {model.name} is none.")
        return cls.of(model, run["trained_parameters"], run["recipe"]["lora_rank"])

    def check(self, recipe: Recipe, control: Checkpoint) -> None:
        if recipe.trains not in ("lora", "second-map"):
            raise SettingsError(
                f"--match has no effect with `trains: {recipe.trains}`, which trains the same tensors in every model. "
                "It needs the lora, qlora or second-map recipe."
            )
        if recipe.trains == "second-map" and (control.is_differential or not self.twinned):
            raise SettingsError("With the second-map recipe, --match names a converted model, and MODEL is its source.")
        if recipe.trains == "second-map" and not self.twinned <= control.tensors.keys():
            raise SettingsError(
                f"A control for the second-map recipe trains the query and key projections alone, and {control.name} "
                "does not hold them as tensors of their own. Use the attention or lora recipe."
            )
