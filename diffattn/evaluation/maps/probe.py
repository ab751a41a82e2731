"""An attention backend that lets its user see or change the logits, a block of queries at a time.

It never holds more than one block's rows, so its memory is linear in the context. It works for any model that
uses Transformers' attention interface, on unpadded input without a cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import RLock, get_ident
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from diffattn.core.compat import using_backend
from diffattn.core.families import description_of, is_listed
from diffattn.errors import CheckpointError
from diffattn.modeling_diff.diff_attention import View

BACKEND = "diffattn_probe"
BLOCK = 128
_ONE_AT_A_TIME = RLock()  # a probe changes the model and Transformers' tables, and then restores them


class NotProbeable(CheckpointError):
    """The model's attention cannot be observed."""


@dataclass(frozen=True)
class _Rule:
    """Stands in for the mask: the family's own rule for which keys a query may see."""

    may_see: Callable[..., Tensor]

    def __getitem__(self, index: Any) -> "_Rule":
        return self  # Gemma 4 cuts its mask down to the queries whose logits are wanted


@dataclass
class Probe:
    # Gets logits [batch, heads, queries, keys] and which of them are visible; returns the logits to use.
    on_logits: Callable[[Tensor, Tensor], Tensor] | None = None
    queries: Sequence[int] = ()
    layers: Sequence[int] | None = None
    # By attention module, the maps [batch, heads, queries, keys] of those queries in each of its calls, on the CPU.
    rows: dict[Any, list[Tensor]] = field(default_factory=dict)
    thread: int = field(default_factory=get_ident)

    def is_running(self) -> bool:
        """Other threads may use the model meanwhile, and must not notice the probe."""
        return get_ident() == self.thread

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
        if options.get("position_bias") is not None or isinstance(mask, Tensor):
            raise NotProbeable("its attention has terms besides Q·K")
        total = k.shape[2]
        first = total - q.shape[2]  # Gemma 4's last layers get only the queries whose logits are wanted
        positions = torch.arange(total, device=q.device)

        def visible(queries: Tensor) -> Tensor:
            behind = queries[:, None] - positions[: int(queries.max()) + 1]
            if mask is None:
                return (behind >= 0) & (behind < (options.get("sliding_window") or total))
            return mask.may_see(0, 0, queries[:, None], positions[None, : behind.shape[1]]).expand_as(behind)

        def maps(queries: Tensor) -> Tensor:
            return self._maps(q[:, :, queries - first], k, visible(queries), options)

        if len(self.queries) and (self.layers is None or module.layer_idx in self.layers):
            blocks = torch.tensor(self.queries, device=q.device).split(BLOCK)
            kept = [pad(rows, (0, total - rows.shape[-1])).cpu() for rows in map(maps, blocks)]
            while isinstance(module, View):
                module = module.original
            self.rows.setdefault(module, []).append(torch.cat(kept, dim=2))

        is_plain = not (first or self.on_logits or options.get("softcap")) and options.get("s_aux") is None
        if is_plain and visible(positions[-1:]).all():  # then a fused kernel gives the same, and needs no maps
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
            output = scaled_dot_product_attention(q, k, v, is_causal=True, scale=options.get("scaling"))
            return output.transpose(1, 2).contiguous(), None
        output = q.new_empty(len(q), q.shape[2], q.shape[1], v.shape[-1])
        for queries in positions[first:].split(BLOCK):
            weights = maps(queries).to(v.dtype)
            grouped = weights.view(len(q), k.shape[1], -1, weights.shape[-1]) @ v[:, :, : weights.shape[-1]]
            output[:, queries - first] = grouped.view(*weights.shape[:3], -1).transpose(1, 2)
        return output, None

    def _maps(self, q: Tensor, k: Tensor, visible: Tensor, options: dict[str, Any]) -> Tensor:
        """Of a block of queries, over the keys up to the last of them. In fp16, Q·K could overflow before its scale."""
        batch, heads, _, size = q.shape
        keys = visible.shape[1]
        grouped = q.float().reshape(batch, k.shape[1], -1, size)  # a KV group's heads in one product
        logits = (grouped @ k[:, :, :keys].float().mT).view(batch, heads, -1, keys)
        logits *= options.get("scaling") or size**-0.5
        if cap := options.get("softcap"):
            logits = cap * (logits / cap).tanh()
        if self.on_logits is not None:
            logits = self.on_logits(logits, visible)
        return _softmax(logits.masked_fill(~visible, -torch.inf), options.get("s_aux"))


def _softmax(logits: Tensor, sinks: Tensor | None) -> Tensor:
    """A head's sink takes its share, and has no value."""
    if sinks is None:
        return logits.softmax(-1)
    total = logits.logsumexp(-1, keepdim=True).logaddexp(sinks.view(-1, 1, 1).float())
    return (logits - total).exp()


@contextmanager
def probing(model: Any, on_logits: Callable[[Tensor, Tensor], Tensor] | None = None, **keep: Any) -> Iterator[Probe]:
    """`keep` has the `queries` and `layers` whose maps are wanted."""
    is_known = is_listed(model.config)
    if is_known and description_of(model.config).reads_mask:
        raise NotProbeable("it chooses the keys that each query sees")
    if not (is_known or model.is_backend_compatible()):
        raise NotProbeable("it does not use Transformers' attention interface")
    probe = Probe(on_logits, **keep)
    with _ONE_AT_A_TIME:
        AttentionInterface.register(BACKEND, probe.attend)
        # Another family might take the rule for a tensor.
        AttentionMaskInterface.register(BACKEND, lambda mask_function, **_: _Rule(mask_function) if is_known else None)
        try:
            with using_backend(model, BACKEND):
                yield probe
        finally:
            AttentionInterface.register(BACKEND, Probe().attend)  # the used one would keep the model alive
