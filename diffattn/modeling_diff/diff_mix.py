"""How a head combines its two attention outputs: the formula of each variant.

Shapes: x is the layer's input [batch, tokens, hidden]; o1 and o2 are softmax(Q_i K_iᵀ / √d) V, each
[batch, tokens, heads, d], even where several heads share one o2.

Parameters here are fp32 in a model of any dtype, since bf16 would round their updates away. They sit in a module,
outside any `nn.Linear`, so that PEFT can save them whole and nothing quantizes them.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .diff_heads import Heads

MIX_NAME = "diff_mix"
TWIN_NAME = "twin"
BLEND_NAME = "norm_blend"
# The `paper` variant's λ is unbounded, and g = λ / (1 − λ) has a pole at 1.
MAX_LAMBDA_FOR_G = 0.99


def subtract(o1: Tensor, o2: Tensor, g: Tensor) -> Tensor:
    """O1 + g·(O1 − O2), in one pass. With g = λ / (1 − λ) that is (O1 − λ·O2) / (1 − λ).

    Equal groups give exactly O1 in any dtype.
    """
    return torch.lerp(o1, o2, -g.to(o1.dtype))


def is_added(name: str) -> bool:
    """Whether a tensor is one of those that conversion adds."""
    return f".{TWIN_NAME}." in name or f".{MIX_NAME}." in name


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.float32))


class Mix(nn.Module):
    """The part of a variant that comes after the two softmaxes."""

    # Styles, by name under this module, for a layer whose heads are divided among tensor-parallel ranks.
    # `packed_colwise` cuts vectors by head and runs the module on each rank's own pieces.
    tp_plan: ClassVar[dict[str, str]] = {"": "packed_colwise"}
    by_token: ClassVar[bool] = False  # λ depends on the input, so the weights alone do not give it

    def __init__(self, heads: Heads, layer_idx: int, lambda_init: float) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.lambda_init = lambda_init

    def reset(self, retrofit: bool) -> None:
        """Set the starting values: for a conversion, or for training from scratch."""
        raise NotImplementedError

    def lam(self, x: Tensor | None = None) -> Tensor:
        """λ, broadcastable to [batch, tokens, heads]. It needs `x` only if it is `by_token`."""
        raise NotImplementedError

    def combine(self, x: Tensor, o1: Tensor, o2: Tensor) -> Tensor:
        """Mix the two groups linearly. It works on two attention maps just as it does on two outputs."""
        raise NotImplementedError

    def forward(self, x: Tensor, o1: Tensor, o2: Tensor, maps: bool = False) -> Tensor:
        return self.combine(x, o1, o2).to(o1.dtype)


class GainMix(Mix):
    """`split` and `shared`: head = gain · (O1 + g·(O1 − O2)), with g and gain per head."""

    def __init__(self, heads: Heads, layer_idx: int, lambda_init: float) -> None:
        super().__init__(heads, layer_idx, lambda_init)
        self.g = _parameter(heads.count)
        self.gain = _parameter(heads.count)

    def reset(self, retrofit: bool) -> None:
        init.constant_(self.g, self.lambda_init / (1 - self.lambda_init))
        init.ones_(self.gain)

    def lam(self, x: Tensor | None = None) -> Tensor:
        return self.g / (1 + self.g)

    def combine(self, x: Tensor, o1: Tensor, o2: Tensor) -> Tensor:
        head = subtract(o1, o2, self.g[:, None])
        # gain · head. bf16 holds gain − 1 closely, and would round the gain itself to 1.
        excess = (self.gain[:, None] - 1).to(head.dtype)
        return head.addcmul(head, excess) if torch.is_grad_enabled() else head.addcmul_(head, excess)


class GroupMix(GainMix):
    """`grouped`: the same, with one O2 for all the heads of a KV group. That is no copy of O1, so g starts at 0."""

    def reset(self, retrofit: bool) -> None:
        super().reset(retrofit)
        if retrofit:
            init.zeros_(self.g)


class TokenMix(Mix):
    """`v2`: head = 2 · (O1 − λ·O2), with λ = sigmoid(x·W) per token and head."""

    tp_plan: ClassVar[dict[str, str]] = {**Mix.tp_plan, ".lambda_weight": "colwise"}
    by_token = True

    def __init__(self, heads: Heads, layer_idx: int, lambda_init: float) -> None:
        super().__init__(heads, layer_idx, lambda_init)
        self.lambda_weight = _parameter(heads.count, heads.hidden_size)

    def reset(self, retrofit: bool) -> None:
        bound = self.lambda_weight.shape[-1] ** -0.5  # as for the authors' `nn.Linear`
        if retrofit:
            init.zeros_(self.lambda_weight)
        else:
            init.uniform_(self.lambda_weight, -bound, bound)

    def lam(self, x: Tensor | None = None) -> Tensor:
        if x is None:
            raise ValueError("λ of the v2 variant depends on the tokens.")
        logits = nn.functional.linear(x, self.lambda_weight.to(x.dtype))
        return logits.to(self.lambda_weight.dtype).sigmoid()

    def combine(self, x: Tensor, o1: Tensor, o2: Tensor) -> Tensor:
        return 2 * (o1 - self.lam(x)[..., None] * o2)


class PaperLambda(nn.Module):
    """λ = exp(λq1·λk1) − exp(λq2·λk2) + λ_init. Its own module, since tensor parallelism must not cut the vectors."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.q1, self.k1, self.q2, self.k2 = (_parameter(size) for _ in range(4))

    def forward(self, lambda_init: Tensor) -> Tensor:
        return (self.q1 * self.k1).sum().exp() - (self.q2 * self.k2).sum().exp() + lambda_init


class PaperMix(Mix):
    """`paper`: head = (1 − λ_init) · RMSNorm(O1 − λ·O2), with one λ per layer.

    No pretrained model survives that norm, so `norm_blend` leads to it from the exact form: 0 after conversion,
    1 when the norm is fully on.
    """

    tp_plan: ClassVar[dict[str, str]] = {**Mix.tp_plan, ".lambda_shift": "replicated_with_grad_allreduce"}
    norm_blend: Tensor

    def __init__(self, heads: Heads, layer_idx: int, lambda_init: float) -> None:
        super().__init__(heads, layer_idx, lambda_init)
        self.eps = heads.eps
        self.lambda_shift = PaperLambda(heads.size)
        self.norm_weight = _parameter(heads.count * heads.value_size)
        self.register_buffer("norm_blend", torch.empty(1, dtype=torch.float32))

    def reset(self, retrofit: bool) -> None:
        # Never zero, where these products have no gradient.
        shift = self.lambda_shift
        vectors = [shift.q1, shift.k1, shift.q2, shift.k2]
        if retrofit:  # equal pairs start λ at exactly λ_init; the seed makes conversion repeatable
            drawn = 0.1 * torch.randn(2, len(shift.q1), generator=torch.Generator().manual_seed(self.layer_idx))
            for vector, values in zip(vectors, drawn.repeat(2, 1), strict=True):
                init.copy_(vector, values)
        else:
            for vector in vectors:
                init.normal_(vector, std=0.1)
        init.ones_(self.norm_weight)
        init.constant_(self.norm_blend, 0.0 if retrofit else 1.0)

    def lam(self, x: Tensor | None = None) -> Tensor:
        # Under tensor parallelism, Transformers 5.17 sums a module's gradients over the ranks only if one of its
        # inputs has a gradient too. The zero gives it one.
        return self.lambda_shift(0 * self.norm_weight[:1] + self.lambda_init)

    def combine(self, x: Tensor, o1: Tensor, o2: Tensor) -> Tensor:
        lam = self.lam().clamp(max=MAX_LAMBDA_FOR_G)
        return subtract(o1, o2, lam / (1 - lam))

    def normalized(self, o1: Tensor, o2: Tensor) -> Tensor:
        """The paper's head before the norm's weight."""
        difference = o1 - self.lam() * o2
        return (1 - self.lambda_init) * difference * (difference.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    def forward(self, x: Tensor, o1: Tensor, o2: Tensor, maps: bool = False) -> Tensor:
        head = self.combine(x, o1, o2)
        if not maps:
            paper = self.norm_weight.view(-1, o1.shape[-1]) * self.normalized(o1, o2)
            head = (1 - self.norm_blend) * head + self.norm_blend * paper
        return head.to(o1.dtype)


@dataclass(frozen=True)
class Variant:
    mix: type[Mix]
    splits_keys: bool  # the second group has keys of its own, and not only queries
    default_lambda_init: float | str | None  # None: the variant takes no such setting
    lambda_lr: float  # Adam moves each element by about its rate, so a λ that sums many elements needs a lower one
    exports_to: str | None  # the value of `export --to` that holds it exactly
    by_group: bool = False  # the heads of a KV group share one twin, their noise head

    def heads_per_twin(self, heads: Heads) -> int:
        return heads.count // heads.groups if self.by_group else 1

    def twins(self, heads: Heads) -> dict[str, tuple[str, int]]:
        """For each projection of the second group, the module that holds the first, and its number of outputs."""
        fused = heads.family.fused
        query_outputs = heads.count // self.heads_per_twin(heads) * heads.size
        queries = {"q_proj" if fused else heads.queries: (heads.queries, query_outputs)}
        keys = {"k_proj": (heads.queries if fused in ("blocks", "heads") else "k_proj", heads.groups * heads.size)}
        return queries | keys if self.splits_keys else queries


VARIANTS = {
    "split": Variant(GainMix, splits_keys=True, default_lambda_init=0.5, lambda_lr=1e-2, exports_to="stock"),
    "shared": Variant(GainMix, splits_keys=False, default_lambda_init=0.5, lambda_lr=1e-2, exports_to="stock"),
    "v2": Variant(TokenMix, splits_keys=False, default_lambda_init=None, lambda_lr=3e-4, exports_to=None),
    "paper": Variant(PaperMix, splits_keys=True, default_lambda_init="paper", lambda_lr=1e-3, exports_to="diffllama"),
    "grouped": Variant(
        GroupMix, splits_keys=False, default_lambda_init=None, lambda_lr=1e-2, exports_to="stock", by_group=True
    ),
}
