"""Finds a layer's attention projections among a checkpoint's tensors."""

from itertools import accumulate

from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.tensors import Tensors
from diffattn.modeling_diff.diff_mix import MIX_NAME, TWIN_NAME, Mix


def _within(model: Checkpoint, layer: int, module: str) -> Tensors:
    prefix = f"{model.layout.attention(layer)}.{module}."
    return {name.removeprefix(prefix): tensor for name, tensor in model.tensors.items() if name.startswith(prefix)}


def first_group(model: Checkpoint, layer: int) -> Tensors:
    """A layer's own projections by name, such as `q_proj.weight`. A fused projection is cut into its parts."""
    layout = model.layout
    if layout.fused is None:
        return {f"{p}.{name}": t for p in layout.projections for name, t in _within(model, layer, p).items()}
    fused, widths = _within(model, layer, layout.fused)["weight"], layout.widths(layer)
    parts = zip(layout.projections, widths, accumulate(widths), strict=True)
    return {f"{name}.weight": fused.rows(end - width, end) for name, width, end in parts}


def second_group(model: Checkpoint, layer: int) -> Tensors:
    """A layer's twins, under the same names as in `first_group`. A plain layer has none."""
    return _within(model, layer, TWIN_NAME)


def load_mix(model: Checkpoint, layer: int) -> Mix:
    mix, stored = model.config.variant.mix(model.config, layer), _within(model, layer, MIX_NAME)
    mix.load_state_dict({name: stored[name].load() for name in mix.state_dict()})
    return mix.requires_grad_(False)
