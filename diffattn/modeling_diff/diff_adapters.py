"""Lets an adapter that was trained for the source compute on its conversion what it did there.

It has tensors for the first group alone. Were the twins left as they are, the subtraction would double its effect.
"""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from .diff_attention import DiffAttention
from .diff_families import MODEL_TYPE_PREFIX
from .diff_mix import TWIN_NAME

# These share or draw their tensors by the set of all the adapted modules, to which the twins add.
# SHADOW builds a small model of its own, which would have twins too.
_LAID_OUT_OVER_ALL = ("ADAMSS", "FROD", "SHADOW", "TINYLORA", "UNILORA")


def for_twins(model: Any, state: Mapping[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    """The tensors to load beside `state`, whose names have `prefix` before those of the model."""
    for config in model.peft_config.values():
        if config.peft_type in _LAID_OUT_OVER_ALL:
            refuse_if_for_the_source(config.base_model_name_or_path)
    added: dict[str, Tensor] = {}
    beyond_reach: list[str] = []
    for name, attention in model.named_modules():
        if not isinstance(attention, DiffAttention):
            continue
        for part, (twin, (first, _)) in enumerate(model.config.variant.twins(attention.heads).items()):
            of_first, of_twin = f"{prefix}{name}.{first}.", f"{prefix}{name}.{TWIN_NAME}.{twin}."
            given = [key for key in _adapter_of(getattr(attention, first)) if of_first + key in state]
            places = _adapter_of(getattr(attention.twin, twin))
            given = [key for key in given if of_twin + key not in state]
            beyond_reach += [key for key in given if key not in places]
            for key in filter(places.__contains__, given):
                added[of_twin + key] = _cut_for_twin(state[of_first + key], places[key], attention, first, part)
    for name in model.peft_config.keys() & {part for key in beyond_reach for part in key.split(".")}:
        refuse_if_for_the_source(model.peft_config[name].base_model_name_or_path)
    return added


def _adapter_of(projection: Any) -> dict[str, Tensor]:
    tensors = projection.state_dict() if hasattr(projection, "base_layer") else {}
    return {key: tensor for key, tensor in tensors.items() if not key.startswith("base_layer.")}


def _cut_for_twin(tensor: Tensor, place: Tensor, attention: Any, first: str, part: int) -> Tensor:
    """A twin has only its part of a fused projection, and the mean of the heads that it serves."""
    heads = attention.heads
    for dim in (dim for dim, size in enumerate(place.shape) if size != tensor.shape[dim]):
        outputs = tensor.movedim(dim, -1)
        if heads.family.fused and first == heads.queries:
            outputs = heads.cut(outputs)[part].flatten(-2)
        tensor = outputs.unflatten(-1, (-1, attention.heads_per_twin, heads.size)).mean(-2).flatten(-2).movedim(-1, dim)
    return tensor.clone()


def refuse_if_for_the_source(base: str | None) -> None:
    """For an adapter that the twins cannot share. That is no fault if it was trained on the converted model."""
    cure = (
        "With two maps it would not compute what it did with one. Run `convert-to-diff` on the adapter's folder, "
        "which merges it into its source first, or train it on the converted model."
    )
    model_type = None
    with suppress(OSError, ValueError):
        model_type = base and PreTrainedConfig.get_config_dict(base, local_files_only=True)[0].get("model_type")
    if base and not model_type:
        warnings.warn(f"This adapter is for {base}, which may not be a converted model. {cure}", stacklevel=2)
    elif model_type and not model_type.startswith(MODEL_TYPE_PREFIX):
        raise ValueError(f"This adapter is for {base}, which has one attention map. {cure}")
