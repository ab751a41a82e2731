"""Merges any PEFT adapter. PEFT does the arithmetic, on a model that holds only a few layers' weights at a time."""

import warnings
from functools import partial
from typing import Any

import torch
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, get_peft_model, set_peft_model_state_dict

from diffattn.core.compat import unsharded
from diffattn.core.families import Layout
from diffattn.errors import CheckpointError
from diffattn.weights.json_files import read_object
from diffattn.weights.location import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS, Location
from diffattn.weights.model import Checkpoint, config_from_dict, untied, with_text_setting
from diffattn.weights.mxfp4 import has_mxfp4, unpacked
from diffattn.weights.reading import read_file
from diffattn.weights.skeleton import build_skeleton, load_into
from diffattn.weights.tensors import ComputedTensor, Tensors, total_bytes

ADAPTER_PREFIX = "base_model.model."
_KINDS = ("LORA", "IA3", "LOHA", "LOKR")
_OLD_WEIGHTS = "adapter_model.bin"
_BYTES_AT_ONCE = 1 << 27  # as stored; a larger layer is taken whole


def merge_adapter(base: Checkpoint, adapter: Location) -> tuple[dict[str, Any], Tensors]:
    """The merged model's config and tensors. The adapter may have more tokens, and may untie the head."""
    _check_can_merge(base, adapter)
    layout = base.layout
    raw = base.raw_config
    plain = layout.with_tied_head(unpacked(base.tensors))
    resized = _resized_tables(_read_adapter(adapter), plain, layout)
    for table in resized.values():
        raw = with_text_setting(raw, "vocab_size", table.shape[0])
    plain |= layout.with_tied_head(resized)

    merged = merge_into(plain, raw, base, adapter)
    embedding = merged[layout.embedding].load()  # at once, so that a misfit is refused before any work
    packed = plain.keys() - layout.with_tied_head(base.tensors).keys()  # experts in MXFP4 stay as they are
    tensors = base.tensors | {name: merged[name].to(plain[name].dtype) for name in merged if name not in packed}
    if layout.tied and torch.equal(embedding, merged[layout.head].load()):
        del tensors[layout.head]
    elif layout.tied:
        raw = untied(raw)
    return raw, tensors


def merge_into(plain: Tensors, raw_config: dict[str, Any], base: Checkpoint, adapter: Location) -> Tensors:
    """`plain`, which is all or some of the base's tensors, with the adapter merged in. The result is in fp32."""
    settings = read_object(adapter.folder / ADAPTER_CONFIG_FILE)
    trained = {name: tensor.load() for name, tensor in _read_adapter(adapter).items()}
    config = config_from_dict(raw_config)
    layout = base.layout
    layers_at_once = max(1, _BYTES_AT_ONCE * len(layout.layers) // total_bytes(plain))

    def part_of(name: str) -> int | None:
        layer = layout.layer_of(name)
        return None if layer is None else layer // layers_at_once

    @unsharded()
    def merged(part: int | None) -> dict[str, torch.Tensor]:
        model = build_skeleton(config)
        loaded = {name: plain[name].load().to(torch.float32, copy=True) for name in plain if part_of(name) == part}
        load_into(model, loaded)
        try:
            state = _merged_by_peft(model, settings, trained).state_dict()
        except (AttributeError, KeyError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:300].removesuffix(".")
            raise CheckpointError(f"The adapter in {adapter.name} does not fit {base.name}: {reason}.") from error
        state = {name: tensor for name, tensor in state.items() if part_of(name) == part}
        state |= layout.as_stored(dict(state))
        # Files may hold tensors that the model has no place for, such as GPT-2's masks.
        return {name: state.get(name, tensor) for name, tensor in loaded.items()}

    held: dict[str, torch.Tensor] = {}

    def compute(name: str) -> torch.Tensor:
        if name not in held:
            held.clear()  # first, so that only one part is ever in memory
            held.update(merged(part_of(name)))
        return held[name]

    return {name: ComputedTensor(torch.float32, tensor.shape, partial(compute, name)) for name, tensor in plain.items()}


def _read_adapter(adapter: Location) -> Tensors:
    is_old = _OLD_WEIGHTS in adapter.files and ADAPTER_WEIGHTS not in adapter.files
    entry = _OLD_WEIGHTS if is_old else ADAPTER_WEIGHTS
    adapter.fetch([entry])
    return read_file(adapter.weight_file(entry))


def _resized_tables(trained: Tensors, plain: Tensors, layout: Layout) -> Tensors:
    """The embedding and the head, if the adapter has them whole and with another number of tokens."""
    resized = {}
    for saved_as, tensor in trained.items():
        name = saved_as.removeprefix(ADAPTER_PREFIX).replace(".base_layer.", ".")
        if name in (layout.embedding, layout.head) and tensor.shape != plain[name].shape:
            resized[name] = tensor.to(plain[name].dtype)
    return resized


def _check_can_merge(base: Checkpoint, adapter: Location) -> None:
    settings = read_object(adapter.folder / ADAPTER_CONFIG_FILE)
    obstacles = [key for key in ("layer_replication", "megatron_config") if settings.get(key)]
    if settings.get("target_parameters") and has_mxfp4(base.raw_config):
        obstacles.append("target_parameters")
    if settings.get("peft_type") not in _KINDS:
        obstacles.append(f"the type {settings.get('peft_type')!r:.40}")
    if obstacles:
        raise CheckpointError(
            f"The adapter in {adapter.name} has {' and '.join(obstacles)}, which diffattn does not merge. "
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
        missing = [name for name in report.missing_keys if adapted.base_model.prefix in name]
        if missing:
            raise ValueError(f"it lacks {min(missing)}")
        return adapted.merge_and_unload()
