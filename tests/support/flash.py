"""A CPU stand-in for flash-attn's two functions, which enforces their documented contract."""

import math
from itertools import pairwise

import torch
from transformers import modeling_flash_attention_utils as wrapper


def _check(q, k, v):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16"
    assert k.shape == v.shape and q.shape[-1] == k.shape[-1] <= 256, "one head size, of at most 256"
    assert q.shape[-2] % k.shape[-2] == 0, "key/value heads must divide query heads"
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1, "the last dimension must be contiguous"
    # The kernel loads 16 bytes at a time.
    assert all(n % 8 == 0 for t in (q, k, v) for n in (t.storage_offset(), *t.stride()[:-1])), "unaligned"


def _attend(q, k, v, scale, causal, window, softcap):
    """One sequence, [tokens, heads, size]. Masks are aligned at the bottom right."""
    k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    left, right = (math.inf if side < 0 else side for side in window)
    visible = (behind <= left) & (-behind <= (0 if causal else right))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -math.inf).softmax(-1), v).to(q.dtype)


class FlashStandIn:
    def __init__(self):
        self.calls = []

    def batched(
        self,
        q,
        k,
        v,
        dropout_p=0.0,
        softmax_scale=None,
        causal=False,
        window_size=(-1, -1),
        softcap=0.0,
        deterministic=False,
    ):
        self.calls.append("batched")
        assert q.ndim == k.ndim == 4 and len(q) == len(k)
        _check(q, k, v)
        return torch.stack(
            [_attend(*row, softmax_scale, causal, window_size, softcap) for row in zip(q, k, v, strict=True)]
        )

    def varlen(
        self,
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=0.0,
        softmax_scale=None,
        causal=False,
        window_size=(-1, -1),
        softcap=0.0,
        deterministic=False,
    ):
        self.calls.append("varlen")
        assert q.ndim == k.ndim == 3
        _check(q, k, v)
        for bounds, longest, tensor in ((cu_seqlens_q, max_seqlen_q, q), (cu_seqlens_k, max_seqlen_k, k)):
            assert bounds.dtype == torch.int32 and bounds[0] == 0 and bounds[-1] == len(tensor)
            assert bounds.diff().min() >= 0 and bounds.diff().max() <= longest
        spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
        return torch.cat(
            [_attend(q[a:b], k[c:d], v[c:d], softmax_scale, causal, window_size, softcap) for (a, b), (c, d) in spans]
        )

    def install(self, monkeypatch):
        """Only the import of the kernels is replaced. Transformers' own wrapper does the rest."""
        functions = (self.batched, self.varlen, None, wrapper._pad_input, wrapper._unpad_input)
        monkeypatch.setattr(wrapper, "_lazy_imports", lambda *args, **kwargs: functions)
        monkeypatch.setattr(wrapper, "_loaded_implementation", None)
        return self
