"""An attention backend that lets a task see or change the logits, a block of queries at a time.

It never holds more than one block's rows, so its memory is linear in the context. It works for any model that
uses Transformers' attention interface, on unpadded input without a cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from diffattn.compat import using_backend
from diffattn.modeling_diff.diff_attention import View
from diffattn.modeling_diff.diff_families import FAMILIES, source_type

BACKEND = "diffattn_probe"  # Transformers builds no mask for a name that has no mask function
BLOCK = 128


class NotProbeable(Exception):
    """The model's attention cannot be observed."""


@dataclass
class Probe:
    # Gets logits [batch, heads, queries, keys] and which of them are visible; returns the logits to use.
    on_logits: Callable[[Tensor, Tensor], Tensor] | None = None
    # By attention module, the map [heads, keys] of the last query in each of its calls.
    last_rows: dict[Any, list[Tensor]] = field(default_factory=dict)

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
        if any(options.get(name) is not None for name in ("s_aux", "position_bias")) or mask is not None:
            raise NotProbeable("its attention has terms besides Q·K")
        batch, heads, length, size = q.shape
        scale, cap = options.get("scaling") or size**-0.5, options.get("softcap")
        total = k.shape[2]  # Gemma 4's last layers get only the queries whose logits are wanted
        positions, outputs = torch.arange(total, device=q.device), []
        for start, block in zip(range(total - length, total, BLOCK), q.split(BLOCK, dim=2), strict=True):
            stop = start + block.shape[2]
            grouped = block.reshape(batch, k.shape[1], -1, size)  # a KV group's heads in one product
            logits = (grouped @ k[:, :, :stop].mT).view(batch, heads, -1, stop).float() * scale
            if cap:
                logits = cap * (logits / cap).tanh()
            behind = positions[start:stop, None] - positions[:stop]
            visible = (behind >= 0) & (behind < (options.get("sliding_window") or total))
            if self.on_logits is not None:
                logits = self.on_logits(logits, visible)
            weights = logits.masked_fill(~visible, -torch.inf).softmax(-1)
            output = weights.to(v.dtype).view(batch, k.shape[1], -1, stop) @ v[:, :, :stop]
            outputs.append(output.view(batch, heads, stop - start, -1))
        self.last_rows.setdefault(module.original if isinstance(module, View) else module, []).append(
            weights[0, :, -1].clone()
        )
        return torch.cat(outputs, dim=2).transpose(1, 2).contiguous(), None


@contextmanager
def probing(model: Any, on_logits: Callable[[Tensor, Tensor], Tensor] | None = None) -> Iterator[Probe]:
    if not (model.is_backend_compatible() or source_type(model.config) in (*FAMILIES, "diffllama")):
        raise NotProbeable("it does not use Transformers' attention interface")
    probe = Probe(on_logits)
    AttentionInterface.register(BACKEND, probe.attend)
    try:
        with using_backend(model, BACKEND):
            yield probe
    finally:
        AttentionInterface.register(BACKEND, Probe().attend)  # the used one would keep the model alive
