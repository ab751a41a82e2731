"""What a checkpoint is and what it costs, without loading it."""

import math
import os
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch

from diffattn.core.families import DIFFLLAMA, diffllama_lambda, variants_of
from diffattn.core.interface import takes
from diffattn.errors import SettingsError
from diffattn.modeling_diff.diff_families import FAMILIES
from diffattn.modeling_diff.diff_mix import BLEND_NAME, is_added
from diffattn.modeling_diff.modeling_diff import INSTALLED
from diffattn.weights.loaded import Loaded
from diffattn.weights.model import Checkpoint
from diffattn.weights.mxfp4 import unpacked
from diffattn.weights.opening import open_model
from diffattn.weights.projections import first_group, load_mix, second_group, twin_start
from diffattn.weights.soundness import not_finite, require_finite
from diffattn.weights.tensors import ComputedTensor, LazyTensor, StoredTensor, dtype_name, total_bytes
from diffattn_settings.commands import Inspect

# Older files of GPT-2 and Pythia hold their causal masks.
_NO_PARAMETERS = (BLEND_NAME, ".attn.bias", ".attention.bias", ".masked_bias")
# Of each matrix, this much is read to measure how far the groups are apart.
_SAMPLE_BYTES = 1 << 20


@dataclass(frozen=True)
class LayerSummary:
    layer: int
    lambda_mean: float | None  # over heads; None for v2, whose λ depends on the tokens
    distance: float  # ‖W2 − W1‖ / ‖W1‖ over the projections that have a twin


@dataclass(frozen=True)
class Summary:
    family: str
    variant: str | None  # None for a plain model
    dtype: str
    total_layers: int
    differential_layers: list[int]
    parameters: int
    added_parameters: int
    cache_bytes_per_token: int
    plain_cache_bytes_per_token: int
    disk_bytes: int
    layers: list[LayerSummary]  # filled in by `inspect`


@takes(Inspect)
def inspect(options: Inspect) -> Summary:
    """Describe a plain or converted model, and refuse one whose weights are not finite.

    Of a Hub repo it reads only the config, the headers, λ and a sample of the twinned weights.
    """
    is_path = isinstance(options.model, str | os.PathLike)
    if (options.revision or options.base) and not is_path:
        raise SettingsError("`revision` and `base` apply to a folder or a Hub id, and this model is loaded already.")
    checkpoint = (
        open_model(options.model, options.revision, options.base, download=False)
        if is_path
        else Loaded.of(options.model)
    )
    summary = summarize(checkpoint)
    if not checkpoint.origin.repo_id:
        require_finite(checkpoint)
    if checkpoint.is_diffllama:
        summary = replace(summary, variant=DIFFLLAMA, differential_layers=checkpoint.layout.attending)
    summarize_layer = _summarize_diffllama if checkpoint.is_diffllama else _summarize_layer
    layers = [summarize_layer(checkpoint, layer) for layer in summary.differential_layers]
    for found in layers:
        if not math.isfinite(found.distance + (found.lambda_mean or 0)):
            raise not_finite(checkpoint, f"layer {found.layer}")
    return replace(summary, layers=layers)


def summarize(model: Checkpoint) -> Summary:
    layout = model.layout
    tensors = model.tensors
    sizes = {name: math.prod(t.shape) for name, t in unpacked(tensors).items() if not name.endswith(_NO_PARAMETERS)}
    if layout.tied and layout.embedding in sizes:
        sizes.pop(layout.head, None)
    plain_cache = sum(sum(layout.cached(layer)) for layer in layout.attending)
    second_keys = sum(layout.cached(layer)[0] for layer in layout.differential if model.config.variant.splits_keys)
    return Summary(
        family=model.family,
        variant=model.variant,
        dtype=dtype_name(model.dtype),
        total_layers=len(layout.layers),
        differential_layers=layout.differential,
        parameters=sum(sizes.values()),
        added_parameters=sum(size for name, size in sizes.items() if is_added(name)),
        cache_bytes_per_token=model.dtype.itemsize * (plain_cache + second_keys),
        plain_cache_bytes_per_token=model.dtype.itemsize * plain_cache,
        disk_bytes=total_bytes(tensors),
        layers=[],
    )


def _summarize_layer(checkpoint: Checkpoint, layer: int) -> LayerSummary:
    mix = load_mix(checkpoint.tensors, checkpoint.layout, layer)
    first = first_group(checkpoint.tensors, checkpoint.layout, layer)
    second = second_group(checkpoint, layer)
    pairs = [(first[name], second[name]) for name in sorted(second) if name.endswith(".weight")]
    served = checkpoint.layout.module(layer).heads_per_twin
    if served > 1:  # the first noise head stands for all, and is compared with the mean of its heads
        size = checkpoint.layout.heads(layer).size
        pairs = [(twin_start(a.rows(0, served * size), checkpoint.layout, layer), b.rows(0, size)) for a, b in pairs]
    # To spare requests, a file on the Hub gets one block.
    blocks = 1 if any(isinstance(t, StoredTensor) and not t.file.path for t in second.values()) else 16
    lam = None if mix.by_token else mix.lam().mean().item()
    return LayerSummary(layer, lam, _distance(pairs, blocks))


def _summarize_diffllama(checkpoint: Checkpoint, layer: int) -> LayerSummary:
    """Its two groups are the halves of its heads."""
    layout = checkpoint.layout
    prefix = layout.attention(layer) + "."
    vectors = {f"lambda_{v}": checkpoint.tensors[f"{prefix}lambda_{v}"].load() for v in ("q1", "k1", "q2", "k2")}
    lam = diffllama_lambda(SimpleNamespace(lambda_init=layout.module(layer).lambda_init, **vectors))
    pairs = []
    for name in layout.projections[:2]:
        matrix = checkpoint.tensors[f"{prefix}{name}.weight"]
        height = matrix.shape[0]
        pairs.append((matrix.rows(0, height // 2), matrix.rows(height // 2, height)))
    return LayerSummary(layer, lam.item(), _distance(pairs, blocks=1))


def _distance(pairs: list[tuple[LazyTensor, LazyTensor]], blocks: int) -> float:
    w1 = torch.cat([_sample(first, blocks).flatten() for first, _ in pairs])
    w2 = torch.cat([_sample(second, blocks).flatten() for _, second in pairs])
    return ((w2 - w1).norm() / w1.norm()).item()


def _sample(matrix: LazyTensor, blocks: int) -> torch.Tensor:
    """Read evenly spaced blocks of rows, the same ones in any dtype."""
    height, width = matrix.shape
    wanted = max(16, _SAMPLE_BYTES // (2 * width))
    if height <= wanted:
        return matrix.load().float()
    if not isinstance(matrix, StoredTensor):
        matrix = ComputedTensor.holding(matrix.load())
    starts = range(0, blocks * (height // blocks), height // blocks)
    return torch.cat([matrix.rows(start, start + wanted // blocks).load().float() for start in starts])


def support_table() -> list[list[str]]:
    """A header, and a row for each family."""
    rows = [["model_type", "variants", "exports", "packs examples", "sees images", ""]]
    for name, family in FAMILIES.items():
        variants = "all" if family.splits_keys else ", ".join(variants_of(family))
        abilities = ["yes" if able else "no" for able in (family.folds, family.packs, family.images)]
        rows.append([name, variants, *abilities, "" if name in INSTALLED else "needs a later Transformers"])
    return rows
