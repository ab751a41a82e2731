"""The fine-tuned model's tensors, from the starting model's and a training checkpoint, a few at a time."""

from functools import lru_cache, partial
from pathlib import Path

import torch

from diffattn.core.families import Layout
from diffattn.modeling_diff.diff_mix import MIX_NAME
from diffattn.weights.adapters import ADAPTER_PREFIX, merge_into
from diffattn.weights.clones import clones, ready_for_rounding
from diffattn.weights.location import ADAPTER_WEIGHTS, locate
from diffattn.weights.model import Checkpoint
from diffattn.weights.reading import read_file
from diffattn.weights.recipe import Recipe
from diffattn.weights.temperature import TEMPERATURE_NAME, merge_temperatures
from diffattn.weights.tensors import ComputedTensor, LazyTensor, Tensors, WeightFile

_ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, it holds the rows themselves


def is_small(name: str) -> bool:
    """λ, gain and the like: they have their own learning rate and no weight decay, and stay fp32."""
    return f".{MIX_NAME}." in name or f".{TEMPERATURE_NAME}." in name


def rows_name(table: str, recipe: Recipe) -> str:
    """The name under which a checkpoint holds the trained rows of the embedding or the head."""
    name = table.removesuffix(".weight") + _ROWS
    return ADAPTER_PREFIX + name if recipe.method.is_lora else name


def trained_file(recipe: Recipe) -> str:
    return ADAPTER_WEIGHTS if recipe.method.is_lora else "model.safetensors"


def trained_tensors(saved: Path, recipe: Recipe) -> Tensors:
    return read_file(WeightFile.at(saved / trained_file(recipe)))


def merge_checkpoint(start: Checkpoint, folder: Path, recipe: Recipe) -> Tensors:
    """Changed tensors are stored in the precision of the run, or in their own if that is higher.

    A QLoRA adapter is merged into the unquantized weights, as those are what `start` holds.
    """
    base = dict(start.tensors)
    layout = start.layout
    trained = trained_tensors(folder, recipe)
    others = {name: tensor for name, tensor in trained.items() if not name.endswith(_ROWS)}
    if recipe.method.is_lora:
        changed = _with_adapter(start, folder, others)
    elif recipe.method.is_temperature:
        changed = merge_temperatures(base, others, layout)
    else:
        changed = _as_stored(others, base, layout)
    changed |= _with_rows(base, trained, recipe, layout)
    if layout.tied and layout.embedding in changed and layout.head not in changed:
        base.pop(layout.head, None)  # a stale copy would untie them

    def stored(name: str) -> torch.dtype:
        wide = is_small(name) or (name in base and base[name].dtype.itemsize > 2)
        if wide or recipe.precision == "fp32":
            return torch.float32
        return torch.bfloat16 if recipe.precision == "bf16" else start.dtype  # fp16 only stood in for that

    if start.dtype.itemsize < 4:  # it is rounded now, or else when it is loaded
        coarsest = torch.bfloat16 if recipe.precision == "bf16" else start.dtype
        with_trained_mixes = base | {name: tensor for name, tensor in changed.items() if is_small(name)}
        changed = ready_for_rounding(changed, clones(with_trained_mixes, layout), coarsest)
    return base | {name: tensor.to(stored(name)) for name, tensor in changed.items()}


def _with_adapter(start: Checkpoint, folder: Path, adapter: Tensors) -> Tensors:
    """Only the adapted weights are merged, so that the others are copied bit for bit. The mixes are saved whole."""
    adapter = {name.removeprefix(ADAPTER_PREFIX): tensor for name, tensor in adapter.items()}
    names = [name.replace(".lora_A.", ".") for name in adapter if ".lora_A." in name]
    merged = merge_into({name: start.tensors[name] for name in names}, start.raw_config, start, locate(folder))
    return merged | {name: tensor for name, tensor in adapter.items() if ".lora_" not in name}


def _with_rows(base: Tensors, trained: Tensors, recipe: Recipe, layout: Layout) -> Tensors:
    def merge(table: LazyTensor, rows: LazyTensor) -> torch.Tensor:
        return table.load().float().index_copy(0, torch.tensor(recipe.token_rows), rows.load().float())

    changed: Tensors = {}
    for name in (layout.embedding, layout.head):
        rows = trained.get(rows_name(name, recipe))
        if rows is not None:
            table = layout.with_tied_head(base)[name]
            changed[name] = ComputedTensor(torch.float32, table.shape, partial(merge, table, rows))
    return changed


def _as_stored(trained: Tensors, base: Tensors, layout: Layout) -> Tensors:
    """Split the experts, which are trained fused, into the tensors that the starting model stores."""
    renamed = [name for name in trained if name not in base and name != layout.embedding]
    changed = {name: tensor for name, tensor in trained.items() if name not in renamed}

    @lru_cache(maxsize=3)  # a layer's experts are written together
    def parts(name: str) -> dict[str, torch.Tensor]:
        return layout.as_stored({name: trained[name].load()})

    def compute(name: str, part: str) -> torch.Tensor:
        return parts(name)[part]

    for name in renamed:
        blanks = layout.as_stored({name: torch.empty(trained[name].shape, device="meta")})
        for part, blank in blanks.items():
            changed[part] = ComputedTensor(trained[name].dtype, tuple(blank.shape), partial(compute, name, part))
    return changed
