"""`packed_sdpa`: an attention backend whose memory is linear in the length of a packed row.

Transformers gives `sdpa` a dense mask for such a row, which rules out the flash kernel. Here the examples of a row are
laid side by side as a batch instead. With its padding at the end, such a batch needs no mask but causality.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from diffattn.modeling_diff.diff_attention import needs_repeated_heads

PACKED = "packed_sdpa"
_FEW_TOKENS = 64
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


def without_cudnn() -> AbstractContextManager[Any]:
    """cuDNN's attention would make a new plan for almost every pass, since the shapes keep changing."""
    return sdpa_kernel(_KERNELS)


class Examples:
    """Stands in for the mask. Examples are grouped by length, so that no group is more than half padding."""

    def __init__(self, starts: Tensor, window: int | None, dense: Callable[[], Tensor]) -> None:
        """`starts` [B, T] marks each example's first token."""
        self.window = window
        self.dense = dense
        groups = defaultdict(list)
        for start, end in pairwise([*starts.flatten().nonzero()[:, 0].tolist(), starts.numel()]):
            groups[(end - start - 1).bit_length()].append((start, end - 1))
        self.shapes: list[tuple[int, int]] = []  # of each group: its examples, and the length of the longest
        places = []
        real = []
        for spans in groups.values():
            first, last = torch.tensor(spans).T[..., None]
            wanted = first + torch.arange(int((last - first).max()) + 1)
            self.shapes.append((len(wanted), wanted.shape[1]))
            places.append(wanted.minimum(last).flatten())
            real.append((wanted <= last).flatten())
        gathered = torch.cat(places)
        kept = torch.cat(real).nonzero()[:, 0]
        self.gathered = gathered.to(starts.device)
        self.restored = kept[gathered[kept].argsort()].to(starts.device)
        self.are_rows = not starts[:, 1:].any()  # nothing is packed, so nothing need be moved

    def __getitem__(self, index: Any) -> Tensor:
        """Gemma 4 cuts its mask down to the queries whose logits are wanted."""
        return self.dense()[index]

    def apart(self, heads: Tensor) -> list[Tensor]:
        """From [B, H, T, d] to one [examples, H, length, d] for each group."""
        if self.are_rows:
            return [heads]
        tokens = heads.transpose(1, 2).flatten(0, 1).index_select(0, self.gathered.to(heads.device))
        groups = tokens.split([count * length for count, length in self.shapes])
        return [group.unflatten(0, shape).transpose(1, 2) for group, shape in zip(groups, self.shapes, strict=True)]

    def together(self, groups: list[Tensor], rows: int) -> Tensor:
        """From the groups back to [B, T, H, d]."""
        if self.are_rows:
            return groups[0].transpose(1, 2).contiguous()
        tokens = torch.cat([group.transpose(1, 2).flatten(0, 1) for group in groups])
        return tokens.index_select(0, self.restored.to(tokens.device)).unflatten(0, (rows, -1))


def _mask(batch_size: int, q_length: int, kv_length: int, **options: Any) -> Examples | Tensor | None:
    """The family's own rule says where an example starts: at a token that may not see the one before it.

    Anything but whole, causal, unpadded rows gets `sdpa`'s mask.
    """
    usual = partial(sdpa_mask, batch_size=batch_size, q_length=q_length, kv_length=kv_length, **options)
    if not 1 < q_length == kv_length or options.get("attention_mask") is not None or options.get("use_vmap"):
        return usual()
    may_see = options.get("mask_function", causal_mask_function)
    device = options.get("device", "cpu")
    rows = torch.arange(batch_size, device=device)[:, None]
    later = torch.arange(1, q_length, device=device)[None]
    if may_see(rows, 0, later - 1, later).any():
        return usual()
    starts = ~may_see(rows, 0, later, later - 1).expand(batch_size, -1)
    starts = torch.nn.functional.pad(starts, (1, 0), value=True)
    return Examples(starts, options.get("local_size"), partial(usual, allow_is_causal_skip=False))


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if isinstance(attention_mask, Tensor) and attention_mask.shape[1] == 1 and q.shape[2] <= _FEW_TOKENS < k.shape[2]:
        return _after_cache(q, k, v, attention_mask, options), None
    if not isinstance(attention_mask, Examples):
        return sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    if options.get("softcap"):
        raise ValueError(f"{PACKED} cannot apply a soft cap. Use `eager`.")
    examples = attention_mask
    settings = {"dropout_p": options.get("dropout", 0.0), "scale": options.get("scaling")}
    groups = zip(*map(examples.apart, (q, k, v)), strict=True)
    with without_cudnn():
        outputs = [_causal(q, k, v, examples.window, settings) for q, k, v in groups]
    return examples.together(outputs, len(q)), None


def _after_cache(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
    """The heads of a group go in as further rows of their KV head. `sdpa` would copy the cache for each of them."""
    batch, heads, length, size = q.shape
    rows = q.reshape(batch, k.shape[1], -1, size)
    mask = mask.repeat(1, 1, heads // k.shape[1], 1) if length > 1 else mask
    output = scaled_dot_product_attention(rows, k, v, mask, options.get("dropout", 0.0), scale=options.get("scaling"))
    return output.reshape(batch, heads, length, -1).transpose(1, 2).contiguous()


def _causal(q: Tensor, k: Tensor, v: Tensor, window: int | None, settings: dict[str, Any]) -> Tensor:
    heads, length = q.shape[1:3]
    slides = window is not None and window < length
    if heads > k.shape[1] and (slides or needs_repeated_heads(v)):  # no fused kernel takes a mask with grouped heads
        k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    if window is None or not slides:
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=heads > k.shape[1], **settings)
    # One window of queries at a time, over the two windows of keys that they can see.
    band = q.new_ones(window, 2 * window, dtype=torch.bool).tril(window).triu(1)
    blocks = []
    for start, block in zip(range(0, length, window), q.split(window, dim=2), strict=True):
        keys = slice(max(start - window, 0), start + window)
        size = block.shape[2]
        mask = band[:size, 0 if start else window : window + size]
        blocks.append(scaled_dot_product_attention(block, k[:, :, keys], v[:, :, keys], mask, **settings))
    return torch.cat(blocks, dim=2)


AttentionInterface.register(PACKED, _attention)
AttentionMaskInterface.register(PACKED, _mask)
