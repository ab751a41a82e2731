"""Two attention maps per head, for any family, through Transformers' attention interface."""

import copy
import inspect
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaAttention

from .diff_mix import head_size

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaAttention as AttentionBase
else:
    AttentionBase = nn.Module

# Transformers renamed the argument. Before that, `cache` meant something else, so only one name may be read.
CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(LlamaAttention.forward).parameters else "past_key_values"


class Twin(nn.Module):
    """The second group. Its projections are named like the first's, so that one LoRA target reaches both."""

    def __init__(self, config: Any, bias: bool) -> None:
        super().__init__()
        self.q_proj = nn.Linear(config.hidden_size, config.num_attention_heads * head_size(config), bias)
        if config.variant.splits_keys:
            self.k_proj = nn.Linear(config.hidden_size, config.num_key_value_heads * head_size(config), bias)


class DiffAttention(AttentionBase):
    """Mixin that goes before a family's own attention class, which supplies the first group and its settings.

    Shapes: B batch, T new tokens, S cached and new tokens, H query heads, G key/value heads, d head size.
    """

    stock: ClassVar[ModuleType]  # the family's modeling module, for its RoPE and its eager attention
    qk_norm: ClassVar[str | None] = None  # "head": `q_norm` and `k_norm` span one head; "all": they span all heads
    fused_qkv: ClassVar[bool] = False  # one `qkv_proj` in place of three projections
    window: ClassVar[str | None] = None  # the attribute that holds the sliding window, if the family has one

    config: Any
    head_dim: int
    layer_idx: int
    num_key_value_groups: int

    def __init__(self, config: Any, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        first: Any = self.qkv_proj if self.fused_qkv else self.q_proj
        self.twin = Twin(config, bias=first.bias is not None)
        self.diff_mix = config.variant.mix(config, layer_idx)
        self.splits_keys: bool = config.variant.splits_keys
        if not self.splits_keys:
            self.num_key_value_groups *= 2  # the backends read this, and see each head and its twin in one call

    def backend_options(self) -> dict[str, Any]:
        """What the family hands to the attention backend besides scale and dropout: a window, a soft cap."""
        return {"sliding_window": attrgetter(self.window)(self)} if self.window else {}

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        cache = kwargs.pop(CACHE_ARGUMENT, None)
        q, k, v = self.project(hidden_states, position_embeddings)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx, kwargs=kwargs)

        (o1, a1), (o2, a2) = self.attend_twice(q, k, v, attention_mask, kwargs)
        heads = self.diff_mix(hidden_states, o1, o2)  # [B, T, H, d]

        signed_map = None
        if a1 is not None and a2 is not None and kwargs.get("output_attentions", self.config.output_attentions):
            signed_map = self.diff_mix(hidden_states, a1.transpose(1, 2), a2.transpose(1, 2), maps=True).transpose(1, 2)
        return self.o_proj(heads.flatten(2)), signed_map

    def project(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Q [B, 2H, T, d] with each twin after its head; K [B, G, T, d], or K1‖K2 [B, G, T, 2d]; V [B, G, T, d]."""
        if self.fused_qkv:
            kv_width = self.config.num_key_value_heads * self.head_dim
            q1, k1, v = self.qkv_proj(x).tensor_split((-2 * kv_width, -kv_width), dim=-1)
        else:
            q1, k1, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        q = self._heads("q_norm", q1, self.twin.q_proj(x))
        k = self._heads("k_norm", k1, self.twin.k_proj(x)) if self.splits_keys else self._heads("k_norm", k1)
        if getattr(self, "use_rope", True):
            q, k = self.stock.apply_rotary_pos_emb(q, k, *position_embeddings)
        if self.splits_keys:  # side by side, so that any cache holds both keys and only one V
            k = k.transpose(1, 2).reshape(*x.shape[:2], -1, 2 * self.head_dim).transpose(1, 2)
        return q, k, v.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def _heads(self, norm_name: str, *groups: Tensor) -> Tensor:
        """Normalise each group [B, T, n·d] as the family does, and interleave their heads: [B, groups·n, T, d]."""
        if self.qk_norm == "all":
            groups = tuple(getattr(self, norm_name)(group) for group in groups)
        split = [group.unflatten(-1, (-1, self.head_dim)) for group in groups]
        heads = split[0] if len(split) == 1 else torch.stack(split, dim=3).flatten(2, 3)
        if self.qk_norm == "head":
            heads = getattr(self, norm_name)(heads)
        return heads.transpose(1, 2)

    def attend_twice(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, kwargs: dict[str, Any]
    ) -> list[tuple[Tensor, Tensor | None]]:
        """For each group, its output [B, T, H, d] and, from an eager backend, its map [B, H, T, S]."""
        if self.training and self.attention_dropout:
            return self._attend_with_shared_dropout(q, k, v, mask, kwargs)
        if self.splits_keys:
            groups = zip(_untwin(q, dim=1), k.chunk(2, dim=-1), strict=True)
            return [self._attend(queries, keys, v, mask, kwargs) for queries, keys in groups]
        if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] > 1:
            mask = mask.repeat_interleave(2, dim=1)
        output, maps = self._attend(q, k, v, mask, kwargs)
        return list(zip(_untwin(output, dim=2), (None, None) if maps is None else _untwin(maps, dim=1), strict=True))

    @torch.compiler.disable  # compiled code draws its random numbers in its own way
    def _attend_with_shared_dropout(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, kwargs: dict[str, Any]
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Both maps drop the same entries. With a mask each, the subtraction would add their noise, not cancel it.

        The kernels take no dropout mask, so each group gets a call of its own from one state of the generator.
        """
        one_group = copy.copy(self)
        one_group.num_key_value_groups = q.shape[1] // 2 // k.shape[1]
        (q1, q2), (k1, k2) = _untwin(q, dim=1), k.chunk(2, dim=-1) if self.splits_keys else (k, k)
        with torch.random.fork_rng([] if q.is_cpu else [q.device], device_type=q.device.type):
            first = one_group._attend(q1, k1, v, mask, kwargs)
        return [first, one_group._attend(q2, k2, v, mask, kwargs)]

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        backend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, self.stock.eager_attention_forward
        )
        dropout = self.attention_dropout if self.training else 0.0
        options = {"dropout": dropout, "scaling": self.scaling, **self.backend_options(), **kwargs}
        batch, heads, length, size = q.shape
        if length == 1 and self.config._attn_implementation == "sdpa" and _may_stack(q, mask):
            # One token's heads go in as the rows of their KV head, so that the cache is read once and never repeated.
            options["is_causal"] = False
            output, maps = backend(_Ungrouped, q.reshape(batch, k.shape[1], -1, size), k, v, mask, **options)
            output = output.transpose(1, 2)
        else:
            output, maps = backend(self, q, k, v, mask, **options)
        is_map = maps is not None and maps.ndim == 4  # FlexAttention returns log-sum-exps in their place
        return output.reshape(batch, length, heads, size), maps if is_map else None


class _Ungrouped:
    """Stands in for the attention module where there are as many query heads as KV heads."""

    num_key_value_groups = 1


def _may_stack(q: Tensor, mask: Tensor | None) -> bool:
    """Whether one token's query heads may be passed as rows of their KV head, so that the cache is read only once.

    In fp32 that is always safe. In 16 bits it pays only on a GPU with a mask, where `sdpa` would copy the cache for
    each head. Without a mask the GPU's kernel does this by itself, and a CPU would round differently from the source.
    """
    if mask is None:
        return q.dtype == torch.float32
    return mask.shape[1] == 1 and (q.dtype == torch.float32 or q.is_cuda)


def _untwin(heads: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Split interleaved heads into the two groups. The backward pass of this is cheaper than that of two slices."""
    return heads.unflatten(dim, (-1, 2)).unbind(dim + 1)
