"""Fits one plain attention module to a differential one.

While the two groups are close, O1 + g·(O1 − O2) equals, to first order, one head with Q = Q1 + g·(Q1 − Q2), and
likewise K. That is only the start: the fit then lowers the error of the output on real activations.
"""

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffattn.modeling_diff.diff_mix import Variant, is_added

_EPOCHS = 3
_TOKENS_IN_A_STEP = 512
_RATE = 0.02  # relative to a tensor's size, and to the root of the error that is to be removed
_NEGLIGIBLE = 1e-5  # a squared error that is below the rounding of bf16


@dataclass(frozen=True)
class Call:
    """An attention module's arguments for a batch of rows."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    weights: Tensor  # [rows, tokens]: how much an error counts at each token

    def rows(self, start: int, stop: int) -> "Call":
        def cut(value: Any) -> Any:
            if isinstance(value, Tensor) and value.ndim > 1:
                if value.ndim == 4 and value.shape[:3] == (3, *self.weights.shape) and value.is_floating_point():
                    return value[:, start:stop]  # multimodal RoPE has its three axes first
                return value[start:stop] if len(value) == len(self.weights) else value
            if isinstance(value, tuple | list):
                return tuple(map(cut, value))
            return {key: cut(item) for key, item in value.items()} if hasattr(value, "items") else value

        return Call(cut(self.args), cut(self.kwargs), self.weights[start:stop])

    def through(self, module: Any) -> Tensor:
        return module.forward(*self.args, **self.kwargs)[0]

    def size_of(self, difference: Tensor) -> Tensor:
        return (difference.square().sum(-1) * self.weights).sum()


def fit(original: Any, variant: Variant, plain: Any, call: Call, checking: int) -> float:
    """Give `plain` its weights. Returns its squared error on the last `checking` rows, as a share of the output."""
    count, length = call.weights.shape
    step = max(1, _TOKENS_IN_A_STEP // length)
    fitting = count - checking
    batches = [call.rows(start, min(start + step, fitting)) for start in range(0, fitting, step)]
    check = call.rows(fitting, count)
    targets, gain, g = _observe(original, batches)
    wanted = check.through(original)

    def error() -> float:
        return (check.size_of(check.through(plain) - wanted) / check.size_of(wanted).clamp(min=1e-30)).item()

    starts = []
    for factor in (g, torch.zeros_like(g)):  # where the groups are far apart, the first alone may be the better start
        state = _first_order(original, variant, gain, factor)
        plain.load_state_dict(state, assign=True)
        starts.append((error(), state))
    least, best = min(starts, key=lambda start: start[0])
    if least > _NEGLIGIBLE:
        plain.load_state_dict(deepcopy(best), assign=True)
        trained = _trained(original, plain)
        rate = _RATE * math.sqrt(min(least, 1))
        groups = [{"params": [p], "lr": rate * p.square().mean().sqrt().item()} for p in trained]
        optimizer = torch.optim.Adam(groups, eps=1e-20)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _EPOCHS * len(batches))
        for _ in range(_EPOCHS):
            for batch, target in zip(batches, targets, strict=True):
                with torch.enable_grad():
                    batch.size_of(batch.through(plain) - target).backward(inputs=trained)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            reached = error()
            if reached < least:
                least = reached
                best = deepcopy(plain.state_dict())
    plain.load_state_dict(best, assign=True)
    return least


def _trained(original: Any, plain: Any) -> list[Tensor]:
    """Keys and values that later layers may share stay as they are."""
    only = None if original.heads.family.splits_keys else (original.heads.queries, original.heads.family.output)
    return [p.requires_grad_() for name, p in plain.named_parameters() if only is None or name.startswith(only)]


def _observe(original: Any, batches: list[Call]) -> tuple[list[Tensor], Tensor, Tensor]:
    """The module's outputs, and the gain [heads, size] and g [heads] that describe its mix best, in any variant."""
    sums: list[Tensor] = []

    def note(mix: Any, args: tuple[Tensor, ...], head: Tensor) -> None:
        parts = torch.stack([args[1], args[1] - args[2], head]) * batch.weights.sqrt()[..., None, None]
        sums.append(torch.einsum("ibthd,jbthd->hdij", parts, parts).double())

    outputs = []
    with original.diff_mix.register_forward_hook(note):
        for batch in batches:
            outputs.append(batch.through(original))
    moments = torch.stack(sums).sum(0)
    by_head = moments.sum(1)
    ridge = 1e-12 * by_head[:, :1, :1] * torch.eye(2).to(by_head) + 1e-30 * torch.eye(2).to(by_head)
    first, difference = torch.linalg.solve(by_head[:, :2, :2] + ridge, by_head[:, :2, 2]).T
    g = (difference / first).nan_to_num(0, 0, 0)
    mixed = torch.stack([torch.ones_like(g), g, torch.zeros_like(g)], -1)
    gain = torch.einsum("hi,hdi->hd", mixed, moments[..., 2]) / torch.einsum("hi,hdij,hj->hd", mixed, moments, mixed)
    return outputs, gain.nan_to_num(1, 1, 1).float(), g.float()


def _first_order(original: Any, variant: Variant, gain: Tensor, g: Tensor) -> dict[str, Tensor]:
    heads = original.heads
    twins = original.twin.state_dict()
    state = {name: t.clone() for name, t in original.state_dict().items() if not is_added(f".{name}")}
    served = original.heads_per_twin
    is_transposed = hasattr(getattr(original, heads.queries), "nf")  # as GPT-2 stores its weights

    def by_output(tensor: Tensor) -> Tensor:
        return tensor.t() if is_transposed else tensor

    for part, (twin, (owner, outputs)) in enumerate(variant.twins(heads).items()):
        # The heads that share a key have different g, and it gets their mean.
        factor = g.view(served * outputs // heads.size, -1).mean(1).repeat_interleave(heads.size)
        for kind in ("weight", "bias"):
            if f"{twin}.{kind}" not in twins:
                continue
            first = by_output(state[f"{owner}.{kind}"])
            second = by_output(twins[f"{twin}.{kind}"]).unflatten(0, (-1, heads.size))
            second = second.repeat_interleave(served, dim=0).flatten(0, 1)
            own = torch.arange(len(first), device=first.device)
            if heads.family.fused and owner == heads.queries:
                own = heads.cut(own)[part].flatten()
            first[own] += (first[own] - second) * (factor[:, None] if kind == "weight" else factor)
    by_output(state[f"{heads.family.output}.weight"]).mul_(gain.flatten())
    return state
