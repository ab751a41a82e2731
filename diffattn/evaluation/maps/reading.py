"""The attention maps of a loaded model, for some of its layers and queries."""

import operator
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor

from diffattn.core.families import diffllama_lambda, is_diffllama_attention
from diffattn.errors import SettingsError
from diffattn.evaluation.maps.probe import NotProbeable, probing
from diffattn.evaluation.maps.second_map import SCALE_NAME
from diffattn.modeling_diff.diff_attention import DiffAttention
from diffattn.weights.loaded import causal_model


@dataclass(frozen=True)
class Maps:
    """One layer's maps, each [batch, heads, queries, keys], in fp32 on the CPU. A plain layer has no second one."""

    first: Tensor
    second: Tensor | None
    signed: Tensor  # gain · (first − λ·second) / (1 − λ), or the variant's like of it
    lambdas: Tensor | None  # [batch, heads, queries]
    factor: Tensor | None  # of the same shape: signed = factor · (first − λ·second)


def attention_maps(
    model: Any, input_ids: Any, layers: Iterable[int] | int | None = None, queries: Iterable[int] | int | None = None
) -> dict[int, Maps]:
    """Run a model on unpadded `input_ids`, and return the maps of each layer that has attention.

    `layers` and `queries` choose some by their numbers, which count from the end if they are negative. With a few
    queries, memory grows only linearly with the length. The model's own attention backend makes no difference.
    """
    model = causal_model(model)
    try:
        ids = torch.atleast_2d(torch.as_tensor(input_ids, device=model.device))
    except (TypeError, ValueError, RuntimeError):
        ids = torch.empty(0)
    rows = len(model.get_input_embeddings().weight)
    if ids.ndim != 2 or not ids.numel() or ids.is_floating_point() or not 0 <= ids.min() <= ids.max() < rows:
        raise SettingsError(f"`input_ids` must be one or more rows of equal length, of token ids below {rows}.")
    chosen = places(layers, model.config.get_text_config().num_hidden_layers, "layers")
    try:
        return observe(model, ids, chosen, places(queries, ids.shape[1], "queries"))
    except NotProbeable as reason:
        raise NotProbeable(f"The maps of this {type(model).__name__} cannot be read: {reason}.") from None


def places(given: Iterable[int] | int | None, count: int, name: str) -> list[int]:
    if given is None:
        return list(range(count))
    several = given if isinstance(given, Iterable) else [given]
    try:
        numbers = [operator.index(number) for number in several]
    except TypeError:
        numbers = []
    if not numbers or not all(-count <= number < count for number in numbers):
        raise SettingsError(f"`{name}` takes numbers from 0 to {count - 1}, or from −{count} to −1; not {given!r:.60}.")
    return [number % count for number in numbers]


@torch.no_grad()
def observe(model: Any, ids: Tensor, layers: Sequence[int] | None, queries: Sequence[int]) -> dict[int, Maps]:
    inputs: dict[Any, Tensor] = {}

    def note_input(module: Any, args: Any, kwargs: Any) -> None:
        if probe.is_running():
            x = args[0] if args else kwargs["hidden_states"]
            inputs[module] = x[:, [query - ids.shape[1] for query in queries]]

    def last_token_only(head: Any, args: Any) -> Tensor | None:
        """`logits_to_keep` would make Gemma 4 skip the earlier queries of its last layers."""
        return args[0][:, -1:] if probe.is_running() else None

    with ExitStack() as changes:
        probe = changes.enter_context(probing(model, queries=queries, layers=layers))
        for module in model.modules():
            changes.callback(setattr, module, "training", module.training)
            module.training = False
            if isinstance(module, DiffAttention):
                changes.enter_context(module.register_forward_pre_hook(note_input, with_kwargs=True))
        if head := model.get_output_embeddings():  # A classifier has none.
            changes.enter_context(head.register_forward_pre_hook(last_token_only))
        model(ids, use_cache=False)
        found = {module.layer_idx: _maps(module, rows, inputs.get(module)) for module, rows in probe.rows.items()}
    if not found and layers is None:
        raise NotProbeable("it does not use Transformers' attention interface")
    return found


def _maps(module: Any, rows: list[Tensor], x: Any) -> Maps:
    if isinstance(module, DiffAttention):
        first, second = rows if len(rows) == 2 else module.untwin(rows[0], 1)
        # The mix is linear in the two maps, so two unit inputs show its weights.
        unit = torch.eye(2, device=x.device).expand(*x.shape[:2], first.shape[1], 2, 2)
        weights = module.diff_mix(x, unit[..., 0, :], unit[..., 1, :], maps=True).transpose(1, 2).float().cpu()
        factor = weights[..., 0]
        lam = -weights[..., 1] / factor
    elif is_diffllama_attention(module):
        first, second = rows[0].chunk(2, dim=1)
        with align_module_device(module):
            own = diffllama_lambda(module).item()
        scale = getattr(module, SCALE_NAME, 1)
        factor = torch.full(first.shape[:3], 1 - own + own * scale)
        lam = own * scale / factor
    else:
        return Maps(rows[0], None, rows[0], None, None)
    return Maps(first, second, factor[..., None] * (first - lam[..., None] * second), lam, factor)
