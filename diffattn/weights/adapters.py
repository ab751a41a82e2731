"""Merges any PEFT adapter. PEFT does the arithmetic, on a model that holds only a few layers' weights at a time."""

import warnings
from functools import lru_cache, partial
from typing import Any

import torch
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, get_peft_model, set_peft_model_state_dict

from diffattn.core.compat import as_stored
from diffattn.errors import CheckpointError
from diffattn.weights.json_files import read_object
from diffattn.weights.location import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS, Location
from diffattn.weights.model import Checkpoint, config_from_dict, untied, with_text_setting
from diffattn.weights.mxfp4 import has_mxfp4, unpacked
from diffattn.weights.reading import read_file
from diffattn.weights.skeleton import build_skeleton, load_into
from diffattn.weights.tensors import ComputedTensor, Tensors, total_bytes

_KINDS = ("LORA", "IA3", "LOHA", "LOKR")
_OLD_WEIGHTS = "adapter_model.bin"
_BYTES_AT_ONCE = 1 << 30  # as stored


def merge_adapter(base: Checkpoint, adapter: Location) -> tuple[dict[str, Any], Tensors]:
    """The merged model's config and tensors. The adapter may have more tokens, and may untie the head."""
    settings, layout = read_object(adapter.folder / ADAPTER_CONFIG_FILE), base.layout
    _check_can_merge(settings, base, adapter)
    adapter.fetch(
        [
            entry := _OLD_WEIGHTS
            if {_OLD_WEIGHTS, ADAPTER_WEIGHTS} & adapter.files == {_OLD_WEIGHTS}
            else ADAPTER_WEIGHTS
        ]
    )
    trained = {name: tensor.load() for name, tensor in read_file(adapter.weight_file(entry)).items()}
    whole = {name.removeprefix("base_model.model.").replace(".base_layer.", "."): t for name, t in trained.items()}
    plain, raw = layout.with_tied_head(unpacked(base.tensors)), base.raw_config
    if resized := {
        n: whole[n] for n in (layout.embedding, layout.head) if n in whole and whole[n].shape != plain[n].shape
    }:
        plain |= layout.with_tied_head({n: ComputedTensor.holding(t).to(plain[n].dtype) for n, t in resized.items()})
        raw = with_text_setting(raw, "vocab_size", len(next(iter(resized.values()))))
    config = config_from_dict(raw)
    step = max(1, _BYTES_AT_ONCE * len(layout.layers) // total_bytes(plain))

    def part_of(name: str) -> int | None:
        return None if (layer := layout.layer_of(name)) is None else layer // step

    @lru_cache(maxsize=2)
    def merged(part: int | None) -> dict[str, torch.Tensor]:
        model = build_skeleton(config)
        load_into(model, {n: t.load().to(torch.float32, copy=True) for n, t in plain.items() if part_of(n) == part})
        try:
            state = _merged_by_peft(model, settings, trained).state_dict()
        except (AttributeError, KeyError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:300].removesuffix(".")
            raise CheckpointError(f"The adapter in {adapter.name} does not fit {base.name}: {reason}.") from error
        state = as_stored(build_skeleton(config), {n: t for n, t in state.items() if part_of(n) == part})
        return {name: state[stored] for stored, name in layout.module_names(list(state)).items()}

    def compute(name: str) -> torch.Tensor:
        return merged(part_of(name))[name]

    outside = merged(None)  # now, so that a misfit is refused before any work
    tensors = base.tensors | {
        name: ComputedTensor(tensor.dtype, tensor.shape, partial(compute, name))
        for name, tensor in plain.items()
        if name in layout.with_tied_head(base.tensors) and (part_of(name) is not None or name in outside)
    }
    if layout.tied and torch.equal(outside[layout.embedding], outside[layout.head]):
        del tensors[layout.head]
    elif layout.tied:
        raw = untied(raw)
    return raw, tensors


def _check_can_merge(settings: dict[str, Any], base: Checkpoint, adapter: Location) -> None:
    kind = settings.get("peft_type")
    special = ["layer_replication", "megatron_config", *["target_parameters"] * has_mxfp4(base.raw_config)]
    if obstacle := f"the type {kind!r:.40}" if kind not in _KINDS else next(filter(settings.get, special), None):
        raise CheckpointError(
            f"The adapter in {adapter.name} has {obstacle}, which diffattn does not merge. "
            "Merge it with PEFT's `merge_and_unload` if that can, and give the saved model."
        )


@torch.no_grad()
def _merged_by_peft(model: Any, settings: dict[str, Any], trained: dict[str, torch.Tensor]) -> Any:
    with warnings.catch_warnings(action="ignore"):  # they speak of the skeleton, which has no name and few weights
        config = PEFT_TYPE_TO_CONFIG_MAPPING[settings["peft_type"]].from_peft_type(**settings)
        adapted: Any = get_peft_model(model, config, low_cpu_mem_usage=True)
        state = {name: tensor.to(torch.float32, copy=True) for name, tensor in trained.items()}
        report = set_peft_model_state_dict(adapted, state, low_cpu_mem_usage=True)
        if report.unexpected_keys:
            raise ValueError(f"there is no place for {min(report.unexpected_keys)}")
        if missing := [name for name in report.missing_keys if adapted.base_model.prefix in name]:
            raise ValueError(f"it lacks {min(missing)}")
        return adapted.merge_and_unload()
