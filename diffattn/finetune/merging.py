"""The fine-tuned model's tensors, from the starting model's and a training checkpoint, one tensor at a time."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from diffattn.checkpoint.location import ADAPTER_WEIGHTS
from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.reading import read_file
from diffattn.checkpoint.skeleton import EMBEDDING, HEAD, build_skeleton
from diffattn.checkpoint.tensors import ComputedTensor, LazyTensor, Tensors, WeightFile
from diffattn.finetune.recipe import Recipe
from diffattn.finetune.temperature import fold_temperatures
from diffattn.finetune.trainable import is_small


def trained_tensors(saved: Path, recipe: Recipe) -> Tensors:
    entry = ADAPTER_WEIGHTS if recipe.trains == "lora" else "model.safetensors"
    return read_file(WeightFile.at(saved / entry))


def merged_tensors(start: Checkpoint, trained: Tensors, recipe: Recipe) -> Tensors:
    """Changed tensors are stored in the precision of the run, or in their own if that is higher.

    A QLoRA adapter is merged into the unquantized weights, as those are what `start` holds.
    """
    base = dict(start.tensors)
    if recipe.trains == "lora":
        changed = _with_lora(base, trained, recipe.lora_scale)
    elif recipe.trains == "temperature":
        changed = fold_temperatures(base, trained, start.config)
    else:
        changed = _as_stored(trained, base, start.config)
        if start.config.tie_word_embeddings and EMBEDDING in changed and HEAD not in changed:
            base.pop(HEAD, None)  # a stale copy would untie them

    def stored(name: str) -> torch.dtype:
        wide = is_small(name) or (name in base and base[name].dtype.itemsize > recipe.dtype.itemsize)
        return torch.float32 if wide else recipe.dtype

    return base | {name: tensor.to(stored(name)) for name, tensor in changed.items()}


def _with_lora(base: Tensors, adapter: Tensors, scale: float) -> Tensors:
    def merge(weight: LazyTensor, a: LazyTensor, b: LazyTensor) -> torch.Tensor:
        return torch.addmm(weight.load().float(), b.load().float(), a.load().float(), alpha=scale)

    adapter = {name.removeprefix("base_model.model."): tensor for name, tensor in adapter.items()}
    changed = {name: tensor for name, tensor in adapter.items() if ".lora_" not in name}
    for name in (name.replace(".lora_A.", ".") for name in adapter if ".lora_A." in name):
        a, b = (adapter[name.removesuffix("weight") + f"lora_{part}.weight"] for part in "AB")
        changed[name] = ComputedTensor(torch.float32, base[name].shape, partial(merge, base[name], a, b))
    return changed


def _as_stored(trained: Tensors, base: Tensors, config: Any) -> Tensors:
    """Experts are trained fused. Give them back one by one, as the starting model stores them."""
    renamed = [name for name in trained if name not in base and name != EMBEDDING]
    changed = {name: tensor for name, tensor in trained.items() if name not in renamed}
    if not renamed:
        return changed
    skeleton = build_skeleton(config)
    skeleton._weight_conversions = get_model_conversion_mapping(skeleton, add_legacy=False)

    @lru_cache(maxsize=3)  # a layer's experts are written together
    def parts(name: str) -> dict[str, torch.Tensor]:
        return revert_weight_conversion(skeleton, {name: trained[name].load()})

    for name in renamed:
        shapes = revert_weight_conversion(skeleton, {name: torch.empty(trained[name].shape, device="meta")})
        for part, tensor in shapes.items():
            compute = partial(lambda name, part: parts(name)[part], name, part)
            changed[part] = ComputedTensor(trained[name].dtype, tuple(tensor.shape), compute)
    return changed
