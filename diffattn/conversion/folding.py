"""Rewrites a differential model's tensors and config as those of a model class that Transformers ships.

That rewriting is called a fold. A `split` or `shared` head is two plain heads with the same V, which the output
projection weighs by gain·(1 + g) and −gain·g. So its source family can hold it, with twice the query heads. A
`grouped` model needs only one more head in each KV group.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError

from diffattn.core.families import stock_class_name
from diffattn.errors import CheckpointError
from diffattn.modeling_diff.diff_config import paper_lambda_init
from diffattn.modeling_diff.diff_mix import PaperMix, is_added
from diffattn.weights.model import Checkpoint, config_from_dict
from diffattn.weights.projections import first_group, load_mix, second_group
from diffattn.weights.tensors import ComputedTensor, LazyTensor, Tensors


@dataclass(frozen=True)
class Fold:
    raw_config: dict[str, Any]
    tensors: Tensors  # rearranged only, so exact in their own dtype
    scaled: Tensors  # multiplied by learned factors, and so given in fp32


def fold_to_stock(checkpoint: Checkpoint) -> Fold:
    layout = checkpoint.layout
    to = checkpoint.config.variant.exports_to
    if to is None:
        raise CheckpointError(
            f"{checkpoint.variant} cannot be folded: its λ changes with each token, and weights cannot."
        )
    if to != "stock":
        raise CheckpointError(f"A stock model has no place for the {checkpoint.variant} variant's norm. Use --to {to}.")
    if not layout.family.folds:
        reason = (
            "its query norm spans all heads" if layout.family.wide_norm else "its class cannot hold twice the heads"
        )
        raise CheckpointError(
            f"{checkpoint.family} cannot be folded, because {reason}. Serve it with Transformers. "
            "`diffattn families` lists the families that can be exported."
        )
    architecture = stock_class_name(checkpoint.config)
    served = _heads_per_added_head(checkpoint)
    raw_config = _widened_config(checkpoint, checkpoint.family, architecture, served)
    tensors = _outside_projections(checkpoint)
    scaled: Tensors = {}
    for layer in layout.attending:
        factors = partial(_stock_factors, checkpoint, layer)
        tensors |= _widened_inputs(checkpoint.tensors, checkpoint, layer, second_group(checkpoint, layer), served)
        scaled |= _widened_output(checkpoint.tensors, layout.output(layer), factors, layout.heads(layer).groups, served)
    for module in layout.unbuilt_attention(checkpoint.tensors):
        tensors |= _with_idle_heads(checkpoint, module, served)
    return Fold(raw_config, tensors, scaled)


def _heads_per_added_head(checkpoint: Checkpoint) -> int:
    """Some classes need `hidden_size` to be a multiple of the heads. There a noise head may have to be repeated."""
    served = checkpoint.config.variant.heads_per_twin(checkpoint.layout.heads(checkpoint.layout.attending[0]))
    model_type = "llama" if checkpoint.family == "qwen2" else checkpoint.family  # engines are given it as a Llama
    try:
        config_from_dict(_widened_config(checkpoint, model_type, "", served))
    except (StrictDataclassError, ValueError):
        return 1
    return served


def _widened_inputs(tensors: Tensors, checkpoint: Checkpoint, layer: int, twins: Tensors, served: int) -> Tensors:
    """A KV group's heads are followed by their twins, so that an engine's tensor parallelism keeps them together."""
    layout = checkpoint.layout
    heads = layout.heads(layer)
    first = first_group(tensors, layout, layer)
    widened = layout.projections if checkpoint.config.variant.splits_keys else layout.projections[:1]
    folded = dict(first)
    for name, own in first.items():
        if name.startswith(widened):
            count = own.shape[0] // served
            second = twins.get(name) or own.rows(0, count)  # a plain layer gets copies, which count for nothing
            folded[name] = _concatenate(own, *[second] * (count // second.shape[0]), blocks=heads.groups)
    if heads.family.fused:
        folded = {f"{heads.queries}.weight": _concatenate(*folded.values())}
    return {f"{layout.attention(layer)}.{name}": tensor for name, tensor in folded.items()}


def _with_idle_heads(checkpoint: Checkpoint, module: str, served: int) -> Tensors:
    """Engines build a multi-token-prediction layer from the same config as the others, so it needs their new shape."""
    layout = checkpoint.layout
    last = layout.attending[-1]
    like = layout.attention(last)  # the module is folded under the names of this one
    output = layout.output(last) + ".weight"
    own = {like + n.removeprefix(module): t for n, t in checkpoint.tensors.items() if n.startswith(module + ".")}
    if own[output].shape != checkpoint.tensors[output].shape:
        return {}  # the config's heads do not size it
    factors = torch.eye(2, 1).repeat(1, own[output].shape[1])
    widened = _widened_output(own, layout.output(last), factors.detach, layout.heads(last).groups, served)
    folded = _widened_inputs(own, checkpoint, last, {}, served) | {output: widened[output].to(own[output].dtype)}
    return {module + name.removeprefix(like): tensor for name, tensor in folded.items()}


def _stock_factors(checkpoint: Checkpoint, layer: int) -> torch.Tensor:
    heads = checkpoint.layout.heads(layer)
    if layer in checkpoint.layout.differential:
        mix = load_mix(checkpoint.tensors, checkpoint.layout, layer)
        gain: torch.Tensor = mix.get_parameter("gain")
        g: torch.Tensor = mix.get_parameter("g")
    else:
        gain = torch.ones(heads.count)
        g = torch.zeros(heads.count)
    return torch.stack([gain * (1 + g), -gain * g]).repeat_interleave(heads.size, dim=1)


def fold_to_diffllama(checkpoint: Checkpoint) -> Fold:
    """Transformers' `diffllama` subtracts the second half of its heads from the first, over values twice as wide.

    Two copies of V fill that width and leave the norm's mean square as it is. The second is given zero weight.
    """
    config = checkpoint.config
    if checkpoint.family != "llama" or config.variant.exports_to != "diffllama":
        raise CheckpointError(
            f"--to diffllama takes a Llama of the paper variant, not a {checkpoint.family} of the "
            f"{config.diff_variant} variant."
        )
    if len(config.differential_layers) < config.num_hidden_layers:
        raise CheckpointError("diffllama has no plain layers, and this model was converted with --layers.")
    if config.mlp_bias:
        raise CheckpointError("diffllama has no biases in its MLP, and this model has `mlp_bias`.")
    raw_config = _widened_config(checkpoint, "diffllama", stock_class_name(checkpoint.config, "diffllama"))
    raw_config |= {"attention_dropout": 0.0}  # diffllama refuses any, and it acts only in training
    raw_config |= {"rms_norm_eps": config.rms_norm_eps}  # the default differs between the classes
    tensors = _outside_projections(checkpoint)
    scaled: Tensors = {}
    for layer in range(config.num_hidden_layers):
        mix: Any = load_mix(checkpoint.tensors, checkpoint.layout, layer)
        blend = mix.norm_blend.item()
        if blend != 1:
            raise CheckpointError(
                f"diffllama's norm is always fully on, and this model's is at {blend:.0%} in layer {layer}. "
                "Run `diffattn finetune`, which ramps it in."
            )
        first = first_group(checkpoint.tensors, checkpoint.layout, layer)
        second = first | second_group(checkpoint, layer)
        prefix = checkpoint.layout.attention(layer) + "."
        tensors |= {prefix + name: _concatenate(first[name], second[name]) for name in first}
        weight = mix.norm_weight * (1 - mix.lambda_init) / (1 - paper_lambda_init(layer))
        factors = torch.stack([weight, torch.zeros_like(weight)]).detach
        output = checkpoint.layout.output(layer)
        scaled |= _widened_output(checkpoint.tensors, output, factors, config.num_attention_heads)
        scaled |= {f"{prefix}lambda_{name}": ComputedTensor.holding(v) for name, v in _lambda_vectors(mix).items()}
    return Fold(raw_config, tensors, scaled)


def _lambda_vectors(mix: PaperMix) -> dict[str, torch.Tensor]:
    """diffllama always adds the paper's λ_init. For another, make vectors that give the same λ."""
    vectors = mix.lambda_shift.state_dict()
    if mix.lambda_init == paper_lambda_init(mix.layer_idx):
        return vectors
    shift = mix.lam().item() - paper_lambda_init(mix.layer_idx)
    unit = torch.eye(len(vectors["q1"]))[0]
    return {"q1": unit * math.log1p(max(shift, 0)), "k1": unit, "q2": unit * math.log1p(max(-shift, 0)), "k2": unit}


def _widened_config(checkpoint: Checkpoint, model_type: str, architecture: str, served: int = 1) -> dict[str, Any]:
    heads = checkpoint.layout.heads(checkpoint.layout.attending[0])
    raw = {key: value for key, value in checkpoint.raw_config.items() if not key.startswith("diff_")}
    sizes = {
        "num_attention_heads": heads.count + heads.count // served,
        "num_key_value_heads": 2 * heads.groups if checkpoint.config.variant.splits_keys else heads.groups,
        "head_dim": heads.size,
    }
    if checkpoint.layout.family.images:
        sizes = {"text_config": (raw.get("text_config") or {}) | sizes}  # type: ignore[dict-item]
    return raw | {"model_type": model_type, "architectures": [architecture]} | sizes


def _outside_projections(checkpoint: Checkpoint) -> Tensors:
    """The tensors that a fold leaves as they are."""
    layout = checkpoint.layout
    inputs = [layout.family.queries] if layout.family.fused else layout.projections
    rewritten = [f"{layout.attention(layer)}.{name}." for layer in layout.attending for name in inputs]
    rewritten += [f"{layout.output(layer)}.weight" for layer in layout.attending]
    return {n: t for n, t in checkpoint.tensors.items() if not (is_added(n) or n.startswith(tuple(rewritten)))}


def _concatenate(*parts: LazyTensor, blocks: int = 1) -> LazyTensor:
    """Cut the rows of each part into `blocks`, and take a block of each in turn."""
    dtype = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return ComputedTensor(dtype, shape, lambda: torch.cat([part.load().reshape(blocks, -1) for part in parts], dim=1))


def _widened_output(
    tensors: Tensors, output: str, factors: Callable[[], torch.Tensor], blocks: int, served: int = 1
) -> Tensors:
    """The output projection with each block of columns twice, scaled by the two rows of `factors` [2, columns].

    If a block's `served` heads share one twin, their second copies are summed.
    """
    name = f"{output}.weight"
    weight = tensors[name]
    rows, columns = weight.shape

    def compute() -> torch.Tensor:
        first, second = weight.load().float() * factors()[:, None]
        return torch.cat((first.view(rows, blocks, -1), second.view(rows, blocks, served, -1).sum(2)), dim=2)

    return {name: ComputedTensor(torch.float32, (rows, columns + columns // served), compute)}
