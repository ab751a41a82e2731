"""Both maps of a layer in one call of vLLM's paged attention. The model's own code does all the rest."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from diffattn.modeling_diff.diff_attention import DiffAttention

PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class Paged(DiffAttention):
    """Shapes are as in `DiffAttention`, with the heads of one rank, and with all sequences in one row."""

    attn: Any  # vLLM's, which owns the cache
    joins_keys: bool = False  # the cache holds K1‖K2 beside one V. Otherwise each key has a copy of V.
    projections: Any  # one product for Q, K, V and their twins, where the layer has it
    widths: dict[str, int] | None = None  # of its parts on this rank, by the names of the modules that it replaces

    def _doubled(self, x: Tensor) -> dict[str, Any]:
        if self.widths is None:
            return super()._doubled(x)
        parts = dict(zip(self.widths, self.projections(x).split(list(self.widths.values()), -1), strict=True))
        return super()._doubled(x) | {name: partial(self._part, parts, name) for name in PROJECTIONS}

    def _part(self, parts: dict[str, Tensor], name: str, x: Tensor) -> Tensor:
        if f"twin.{name}" not in parts:
            return parts[name]
        return self._with_twins(self._split(parts[name]), self._split(parts[f"twin.{name}"]), 2).flatten(2)

    def paged_shape(self, heads: int, groups: int) -> dict[str, int]:
        """The arguments of vLLM's attention, from the numbers of the source's heads on this rank."""
        size = self.heads.size
        shape = {"num_heads": heads + heads // self.heads_per_twin, "num_kv_heads": groups, "head_size": size}
        if self.joins_keys:
            return shape | {"head_size": 2 * size, "head_size_v": size}
        return shape | {"num_kv_heads": 2 * groups if self.splits_keys else groups}

    def _attend_twice(self, q: Tensor, k: Tensor, v: Tensor, *unused: Any) -> list[tuple[Tensor, Tensor | None]]:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        tokens, groups, size = v.shape
        if self.splits_keys and not self.joins_keys:
            by_key = q.unflatten(1, (groups, -1, 2)).transpose(2, 3)
            output = self._call(by_key, k, v[:, :, None].expand(-1, -1, 2, -1)).view(tokens, groups, 2, -1, size)
            return [(group.reshape(1, tokens, -1, size), None) for group in output.unbind(2)]
        if self.joins_keys:  # each query has zeros where the other group's key stands
            q = q.unflatten(1, (-1, 2, 1)) * torch.eye(2, dtype=q.dtype, device=q.device)[..., None]
        return [(group, None) for group in self.untwin(self._call(q, k, v).view(1, tokens, -1, size), 2)]

    def _call(self, *qkv: Tensor) -> Tensor:
        return self.attn(*(x.flatten(1) for x in qkv))


@cache
def paged_class(differential: type) -> type:
    return type(differential.__name__, (Paged, differential), {})
