"""Two attention maps per head, for any family.

The family's own `forward` runs, on a view of its module in which each twin follows the heads that it serves: one head,
or in `grouped` all those of a KV group. So the family's norms, RoPE and scales reach both groups, and none of them is
written again here. Where it would call the attention backend, it calls `attend`, which computes both maps and returns
the mixed heads.

Shapes: B batch, T new tokens, S cached and new tokens, H query heads, N twins, G key/value heads, d head size.
"""

import sys
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from .diff_cache import appended, widen_keys
from .diff_heads import Heads, features

# Every copy of this file in a process registers the same function, so it must never change.
BACKEND = "diffattn"
AttentionInterface.register(BACKEND, lambda view, *args, **kwargs: view.attend(*args, **kwargs))


class View:
    """An object with a few of its attributes replaced."""

    def __init__(self, original: Any, changes: dict[str, Any]) -> None:
        self.original = original
        for name, value in changes.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class Twin(nn.Module):
    """The second group. Its projections are named like the first's, so that one LoRA target reaches both."""

    def __init__(self, attention: nn.Module, twins: dict[str, tuple[str, int]]) -> None:
        super().__init__()
        for name, (first_name, outputs) in twins.items():
            first = getattr(attention, first_name)
            inputs, _ = features(first)
            if isinstance(first, Conv1D):
                self.add_module(name, Conv1D(outputs, inputs))
            else:
                self.add_module(name, nn.Linear(inputs, outputs, bias=first.bias is not None))


class DiffAttention(nn.Module):
    """Mixin that goes before a family's own attention class, which supplies the first group."""

    stock: ClassVar[Any]  # that class
    eager: ClassVar[Any]  # its family's eager attention

    config: Any
    layer_idx: int

    def add_second_group(self, heads: Heads, config: Any) -> None:
        self.heads = heads
        self.splits_keys = config.variant.splits_keys
        self.heads_per_twin = config.variant.heads_per_twin(heads)
        self.twin: Any = Twin(self, config.variant.twins(heads))
        self.diff_mix = config.variant.mix(heads, self.layer_idx, config.lambda_init_of(self.layer_idx))

    def __reduce__(self) -> Any:
        return _blank, (self.stock,), self.__getstate__()  # the class is made at run time, so has no name to import

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs["hidden_states"]
        joins = self.splits_keys or self.heads.family.fused == "heads"
        for name, value in list(kwargs.items()):  # the families have three names for the cache
            if isinstance(value, Cache):
                kwargs[name] = View(value, {"update": partial(self._update_cache, value)})
                joins = False  # the keys are joined on their way into the cache
        wants_map = self.heads.family.always_maps or kwargs.get("output_attentions", self.config.output_attentions)
        attend = partial(self.attend, x, joins, wants_map)
        return self.stock.forward(View(self, {"attend": attend, **self._doubled(x)}), *args, **kwargs)

    def _doubled(self, x: Tensor) -> dict[str, Any]:
        """The attributes with which the family's `forward` makes both groups from its input."""
        heads = self.heads
        family = heads.family
        config: dict[str, Any] = {"_attn_implementation": BACKEND}
        changes: dict[str, Any] = {heads.queries: self._fused if family.fused else partial(self._both, heads.queries)}
        if self.splits_keys and family.fused in (None, "gated"):
            changes["k_proj"] = partial(self._both, "k_proj")
        if family.wide_norm:
            changes["q_norm"] = partial(self._norm_each, "q_norm")
            if self.splits_keys:
                changes["k_norm"] = partial(self._norm_each, "k_norm")
        if family.fused == "blocks":  # Phi-3 finds the blocks by the numbers of heads, and GPT-2 by their widths
            key_heads = 2 * heads.groups if self.splits_keys else heads.groups
            query_heads = heads.count + heads.count // self.heads_per_twin
            config["num_attention_heads"] = query_heads
            changes["num_key_value_heads"] = key_heads
            changes["split_size"] = [count * heads.size for count in (query_heads, key_heads, heads.groups)]
        if family.fused == "gated":
            changes[family.output] = self._output_without_twins
        return {"config": View(self.config, config), **changes}

    def _split(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:-1], -1, self.heads.size)

    def _with_twins(self, first: Tensor, twins: Tensor, dim: int) -> Tensor:
        """H + N heads from H and N, which lie along `dim`."""
        served = first.unflatten(dim, (-1, self.heads_per_twin))
        return torch.cat((served, twins.unsqueeze(dim + 1)), dim + 1).flatten(dim, dim + 1)

    def _with_blank_twins(self, first: Tensor, dim: int) -> Tensor:
        """Each twin gets the value of the first head that it serves."""
        return self._with_twins(first, first.unflatten(dim, (-1, self.heads_per_twin)).select(dim + 1, 0), dim)

    def _mean_by_twin(self, first: Tensor, dim: int) -> Tensor:
        return first.unflatten(dim, (-1, self.heads_per_twin)).mean(dim + 1)

    def untwin(self, both: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The two groups of H + N heads. Each has H, since a twin is repeated for all the heads that it serves."""
        served = self.heads_per_twin
        first, twins = both.unflatten(dim, (-1, served + 1)).split((served, 1), dim + 1)
        return first.flatten(dim, dim + 1), twins.expand_as(first).flatten(dim, dim + 1)

    def _both(self, name: str, x: Tensor) -> Tensor:
        """One projection of both groups, [B, T, (H + N)·d]."""
        twins = self._split(getattr(self.twin, name)(x))
        first = getattr(self, name)(x).view(*twins.shape[:-1], -1)
        return torch.cat((first, twins), dim=-1).flatten(2)

    def _fused(self, x: Tensor) -> Tensor:
        """The fused projection of both groups. Where it goes head by head, a part without a twin is repeated."""
        parts = self.heads.cut(getattr(self, self.heads.queries)(x))
        twins = [self._split(self.twin.q_proj(x))]
        if self.splits_keys and len(parts) == 3:
            twins.append(self._split(self.twin.k_proj(x)))
        both = [self._with_twins(parts[i], twin, 2) for i, twin in enumerate(twins)]
        without_twins = parts[len(twins) :]
        if self.heads.family.fused == "blocks":
            return torch.cat((*both, *without_twins), dim=2).flatten(2)
        return torch.cat((*both, *(self._with_blank_twins(part, 2) for part in without_twins)), dim=-1).flatten(2)

    def _norm_each(self, name: str, x: Tensor) -> Tensor:
        """Apply a norm that expects the source's heads to each group by itself.

        A twin that serves several heads gets the mean of their weights.
        """
        groups = self.untwin(x.reshape(*x.shape[:2], -1, self.heads.size), 2)
        norm = getattr(self, name)
        first, second = (norm(g.reshape(*x.shape[:2], -1, *x.shape[3:])).reshape(g.shape) for g in groups)
        return self._with_twins(first, self._mean_by_twin(second, 2), 2).flatten(2).view(x.shape)

    def _output_without_twins(self, gated: Tensor) -> Tensor:
        """A gate that is fused with the queries came out for the twins too, so `attend` filled their places."""
        first, _ = self.untwin(self._split(gated), 2)
        return getattr(self, self.heads.family.output)(first.flatten(2))

    def _join(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """K1‖K2 [B, G, T, 2d] side by side, so that any cache holds both keys and only one V."""
        if self.heads.family.fused == "heads":
            k = k if self.splits_keys else k[:, ::2]
            v = v[:, ::2]
        if self.splits_keys:
            k = k.transpose(1, 2).reshape(k.shape[0], k.shape[2], -1, 2 * self.heads.size).transpose(1, 2)
        return k, v

    def _update_cache(self, cache: Any, k: Tensor, v: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        k, v = self._join(k, v)
        if self.splits_keys:
            widen_keys(cache, layer_idx, k.shape[-1])
        return appended(cache, layer_idx, k, v) or cache.update(k, v, layer_idx, *args, **kwargs)

    def attend(
        self, x: Tensor, joins: bool, wants_map: bool, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The mixed heads [B, T, H, d], from Q [B, H + N, T, d]. With an eager backend, also their signed maps."""
        if joins:
            k, v = self._join(k, v)
        attention_mask = mask[0] if mask else options.pop("attention_mask")
        (o1, a1), (o2, a2) = self._attend_twice(q, k, v, attention_mask, options)
        heads = self.diff_mix(x, o1, o2)
        if self.heads.family.fused == "gated":
            heads = self._with_blank_twins(heads, 2)
        signed_map = None
        if wants_map and a1 is not None and a2 is not None:
            signed_map = self.diff_mix(x, a1.transpose(1, 2), a2.transpose(1, 2), maps=True).transpose(1, 2)
        return heads, signed_map

    def _attend_twice(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> list[tuple[Tensor, Tensor | None]]:
        """For each group, its output [B, T, H, d] and, from an eager backend, its map [B, H, T, S]."""
        is_plain = mask is None and not options.get("dropout") and self.config._attn_implementation == "sdpa"
        if self.splits_keys and q.shape[2] == 1 and is_plain and q.is_cpu and q.dtype == torch.float32:
            return [(output, None) for output in _one_token(q, k, v, options.get("scaling"))]
        # One call serves both groups if they share their keys, unless it is to an eager backend without grouped heads.
        takes_groups = hasattr(self, "num_key_value_groups") or self.config._attn_implementation != "eager"
        if takes_groups and not self.splits_keys and not options.get("dropout"):
            return self._attend_at_once(q, k, v, mask, options)
        q1, q2 = self.untwin(q, 1)
        k1, k2 = k.chunk(2, dim=-1) if self.splits_keys else (k, k)
        if options.get("dropout"):
            return self._attend_with_shared_dropout(q1, q2, k1, k2, v, mask, options)
        return [self._call_backend(q1, k1, v, mask, options), self._call_backend(q2, k2, v, mask, options)]

    def _attend_at_once(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> list[tuple[Tensor, Tensor | None]]:
        if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] > 1:
            mask = self._with_blank_twins(mask, 1)
        sinks = options.get("s_aux")
        if sinks is not None:
            options = options | {"s_aux": self._with_twins(sinks, self._mean_by_twin(sinks, 0), 0)}
        output, maps = self._call_backend(q, k, v, mask, options)
        o1, o2 = self.untwin(output, 2)
        a1, a2 = (None, None) if maps is None else self.untwin(maps, 1)
        return [(o1, a1), (o2, a2)]

    @torch.compiler.disable  # compiled code draws its random numbers in its own way
    def _attend_with_shared_dropout(
        self, q1: Tensor, q2: Tensor, k1: Tensor, k2: Tensor, *others: Any
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Both maps drop the same entries. With a mask each, the subtraction would add their noise, not cancel it.

        The kernels take no dropout mask, so each group gets a call of its own from one state of the generator.
        """
        with torch.random.fork_rng([] if q1.is_cpu else [q1.device], device_type=q1.device.type):
            first = self._call_backend(q1, k1, *others)
        return [first, self._call_backend(q2, k2, *others)]

    def _call_backend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        name = self.config._attn_implementation
        backend = ALL_ATTENTION_FUNCTIONS.get_interface(name, self.eager)
        batch, heads, length, size = q.shape
        # One token's heads can go in as the rows of their KV head, so that the cache is read once and never repeated.
        stacks = length == 1 and name == "sdpa" and _may_stack(q, mask)
        if stacks:
            q = q.reshape(batch, k.shape[1], -1, size)
            options = options | {"is_causal": False}
        elif name == "sdpa" and mask is None and needs_repeated_heads(v):
            k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
        changes = {"num_key_value_groups": q.shape[1] // k.shape[1]}
        if options.get("s_aux") is not None:  # an eager backend reads them from the module
            changes["sinks"] = options["s_aux"]
        output, maps = backend(View(self, changes), q, k, v, mask, **options)
        output = output.transpose(1, 2) if stacks else output
        is_map = maps is not None and maps.ndim == 4  # FlexAttention returns log-sum-exps in their place
        return output.reshape(batch, length, heads, -1), maps if is_map else None


@cache
def differential_class(stock: type) -> Any:
    eager = staticmethod(sys.modules[stock.__module__].eager_attention_forward)
    return type(f"Diff{stock.__name__}", (DiffAttention, stock), {"stock": stock, "eager": eager})


def _blank(stock: type) -> DiffAttention:
    return object.__new__(differential_class(stock))


def needs_repeated_heads(v: Tensor) -> bool:
    """On CUDA only the flash kernel takes grouped heads. Without it, `sdpa` would fall back on quadratic memory."""
    if not v.is_cuda:
        return False
    in_16_bits = v.element_size() == 2 or torch.is_autocast_enabled("cuda")
    return not in_16_bits or v.shape[-1] > 256 or torch.cuda.get_device_capability(v.device) < (8, 0)


def _may_stack(q: Tensor, mask: Tensor | None) -> bool:
    """Whether one token's query heads may be passed as rows of their KV head, so that the cache is read only once.

    In fp32 that is always safe. In 16 bits it pays only on a GPU with a mask, where `sdpa` would copy the cache for
    each head. Without a mask the GPU's kernel does this by itself, and a CPU would round differently from the source.
    """
    if mask is None:
        return q.dtype == torch.float32
    return mask.shape[1] == 1 and (q.dtype == torch.float32 or q.is_cuda)


def _one_token(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, ...]:
    """Both groups' outputs from one pass over K1‖K2 and one over V. On a CPU that takes half of two `sdpa` calls.

    Each query is padded with zeros where the other group's key stands.
    """
    batch, groups, _, width = k.shape
    pairs = q.reshape(batch, groups, -1, 2, 1, width // 2)
    scale = scale or (width // 2) ** -0.5
    rows = (pairs * (scale * torch.eye(2)[..., None])).view(batch, groups, -1, width)
    maps = (k @ rows.mT).mT.softmax(-1)
    return (maps @ v).view(batch, 1, -1, 2, v.shape[-1]).unbind(3)
