"""Finds a model's attention modules, and reads the shape of their heads."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from .diff_families import Family, family_of

# The names that the families give to these modules, and what a module of queries makes besides.
QUERIES = {"q_b_proj": None, "q_proj": None, "qkv_proj": "blocks", "c_attn": "blocks", "query_key_value": "heads"}
OUTPUTS = ("o_proj", "out_proj", "dense", "c_proj")


def features(projection: Any) -> tuple[int, int]:
    """The inputs and outputs of a linear layer, or of GPT-2's `Conv1D`."""
    if hasattr(projection, "nf"):
        return projection.nx, projection.nf
    return projection.in_features, projection.out_features


@dataclass(frozen=True)
class Heads:
    """The heads of one attention module, as its source has them."""

    family: Family
    queries: str  # the name of the module that makes them
    count: int
    groups: int  # of keys and values
    size: int  # of a query or a key
    value_size: int
    hidden_size: int
    eps: float  # that of the model's norms

    @classmethod
    def of(cls, attention: Any, family: Family) -> "Heads":
        size = getattr(attention, "qk_head_dim", None) or getattr(attention, "head_dim", None) or attention.head_size
        value_size = getattr(attention, "v_head_dim", size)
        family = family if family.queries else _as_built(attention, family, size, value_size)
        count = features(getattr(attention, family.output))[0] // value_size
        groups = count // getattr(attention, "num_key_value_groups", 1)
        # Latent attention has a plain `q_proj` where it does not compress its queries.
        queries = "q_proj" if getattr(attention, family.queries) is None else family.queries
        eps = getattr(attention.config, "rms_norm_eps", 1e-5)
        return cls(family, queries, count, groups, size, value_size, attention.config.hidden_size, eps)

    def cut(self, fused: Tensor) -> tuple[Tensor, ...]:
        """The parts of a fused projection's outputs, each as [..., heads, size]. The queries come first."""
        heads = fused.unflatten(-1, (-1, self.size))
        if self.family.fused == "blocks":
            return heads.split((self.count, self.groups, self.groups), dim=-2)
        return heads.unflatten(-2, (-1, 2 if self.family.fused == "gated" else 3)).unbind(-2)


def _as_built(attention: Any, family: Family, size: int, value_size: int) -> Family:
    queries, output = (
        next(n for n in names if getattr(attention, n, None) is not None) for names in (QUERIES, OUTPUTS)
    )
    width = features(getattr(attention, output))[0] // value_size * size
    is_gated = features(getattr(attention, queries))[1] == 2 * width
    norm = getattr(getattr(attention, "q_norm", None), "weight", None)
    wide_norm = norm is not None and norm.numel() == width > size
    fused = QUERIES[queries] or ("gated" if is_gated else None)
    return replace(family, queries=queries, output=output, fused=fused, wide_norm=wide_norm)


def attention_modules(model: Any, family: Family | None = None) -> dict[str, Any]:
    """Those of the language model, by name. A vision tower has another config, and a recurrent layer no queries."""
    queries = (family or family_of(model.config)).queries
    text = type(model.config.get_text_config())
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__.endswith(("Attention", "MLA"))
        and "Cross" not in type(module).__name__
        and type(getattr(module, "config", None)) is text
        and any(hasattr(module, candidate) for candidate in ([queries] if queries else QUERIES))
    }
