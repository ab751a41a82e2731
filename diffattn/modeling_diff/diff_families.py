"""The tested families, by the `model_type` of the source. A line says how a family differs from Llama.

Any other type gets what is safe without knowing it, and the names of its modules are read from the model.
"""

from dataclasses import dataclass, replace
from typing import Any

MODEL_TYPE_PREFIX = "diffattn_"


@dataclass(frozen=True)
class Family:
    queries: str = "q_proj"  # the module of an attention layer that makes the queries
    output: str = "o_proj"  # the projection that follows the heads
    # What else `queries` makes. "blocks": all queries, then all keys, then all values. "heads": a query, a key and a
    # value for each head in turn. "gated": a query and a gate for each head in turn.
    fused: str | None = None
    splits_keys: bool = True  # its keys come from a projection of their own, so that they can have a twin
    wide_norm: bool = False  # `q_norm` and `k_norm` span all heads, or have weights for each
    packs: bool = True  # examples that are packed in one row cannot see each other
    folds: bool = True  # its own class can hold twice the heads, at their present size
    always_maps: bool = False  # its attention is not told of `output_attentions`
    reads_mask: bool = False  # it computes with its mask, which must therefore be a tensor
    multiplies_logits: bool = False  # by `logits_scaling`, by which other families divide them
    images: bool = False  # it wraps a language model, and may take that model's line


_LLAMA = Family()
_FIXED = Family(folds=False)
_WIDE = Family(wide_norm=True, folds=False)
_LATENT = Family("q_b_proj", splits_keys=False, folds=False)
_SPARSE = replace(_LATENT, packs=False, reads_mask=True)  # both maps see the keys that its indexer chooses
_HYBRID = Family(packs=False)  # its recurrent layers carry their state from one example to the next
_GATED = Family(fused="gated", packs=False, folds=False)
_GEMMA4 = Family(splits_keys=False, folds=False)
_IMAGES = Family(images=True)
_QWEN2_VL = replace(_IMAGES, folds=False, packs=False)  # it does not look for borders in plain `position_ids`
_UNLISTED = Family("", "", splits_keys=False, packs=False, folds=False, always_maps=True, reads_mask=True)

FAMILIES = {
    "apertus": _LLAMA,
    "arcee": _LLAMA,
    "aria_text": _LLAMA,
    "bamba": _HYBRID,
    "bitnet": _FIXED,
    "cohere": _WIDE,
    "cohere2": _LLAMA,
    "cohere2_moe": _LLAMA,
    "cwm": _LLAMA,
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "deepseek_v32": _SPARSE,
    "dots1": _LLAMA,
    "ernie4_5": _LLAMA,
    "ernie4_5_moe": _LLAMA,
    "exaone4": _LLAMA,
    "exaone_moe": _LLAMA,
    "flex_olmo": _WIDE,
    "gemma": _LLAMA,
    "gemma2": _LLAMA,
    "gemma3": _IMAGES,
    "gemma3_text": _LLAMA,
    "gemma4": replace(_GEMMA4, images=True),
    "gemma4_text": _GEMMA4,
    "glm": _LLAMA,
    "glm4": _LLAMA,
    "glm4_moe": _LLAMA,
    "glm4_moe_lite": _LATENT,
    "glm_moe_dsa": _SPARSE,
    "gpt2": Family("c_attn", "c_proj", fused="blocks", folds=False, always_maps=True),
    "gpt_neox": Family("query_key_value", "dense", fused="heads", folds=False),
    "gpt_oss": replace(_FIXED, packs=False),  # Transformers 5.17 lets its packed examples see each other
    "granite": _LLAMA,
    "granitemoe": _LLAMA,
    "granitemoehybrid": _HYBRID,
    "granitemoeshared": _LLAMA,
    "helium": _FIXED,
    "hunyuan_v1_dense": _LLAMA,
    "hunyuan_v1_moe": _LLAMA,
    "hy_v3": _LLAMA,
    "hyperclovax": Family(multiplies_logits=True),
    "jais2": _LLAMA,
    "jamba": _HYBRID,
    "lfm2": replace(_HYBRID, output="out_proj"),
    "lfm2_moe": replace(_HYBRID, output="out_proj"),
    "llama": _LLAMA,
    "llama4": _IMAGES,
    "llama4_text": _LLAMA,
    "llava": _IMAGES,
    "mellum": _LLAMA,
    "mimo_v2_flash": _FIXED,
    "minicpm3": _LATENT,
    "minimax_m2": _WIDE,
    "ministral": _LLAMA,
    "ministral3": _LLAMA,
    "mistral": _LLAMA,
    "mistral3": _IMAGES,
    "mixtral": _LLAMA,
    "nanochat": _LLAMA,
    "nemotron": Family(always_maps=True),
    "nemotron_h": _HYBRID,
    "olmo": _LLAMA,
    "olmo2": _WIDE,
    "olmo3": _WIDE,
    "olmoe": _WIDE,
    "phi": Family(output="dense", folds=False),
    "phi3": Family("qkv_proj", fused="blocks"),
    "phimoe": _LLAMA,
    "qwen2": _LLAMA,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_moe": _LLAMA,
    "qwen2_vl": _QWEN2_VL,
    "qwen3": _LLAMA,
    "qwen3_5": replace(_GATED, images=True),
    "qwen3_5_moe": replace(_GATED, images=True),
    "qwen3_5_moe_text": _GATED,
    "qwen3_5_text": _GATED,
    "qwen3_moe": _LLAMA,
    "qwen3_next": _GATED,
    "qwen3_vl": _IMAGES,
    "qwen3_vl_moe": _IMAGES,
    "seed_oss": _LLAMA,
    "smollm3": _LLAMA,
    "solar_open": _LLAMA,
    "starcoder2": _LLAMA,
    "vaultgemma": _LLAMA,
    "youtu": _LATENT,
}


def source_type(config: Any) -> str:
    return config.model_type.removeprefix(MODEL_TYPE_PREFIX)


def family_of(config: Any) -> Family:
    """A wrapper has the attention of the language model in it."""
    name = source_type(config)
    text_name = source_type(config.get_text_config())
    if name in FAMILIES and text_name in (name, f"{name}_text"):
        return FAMILIES[name]
    own, text = FAMILIES.get(name, _UNLISTED), FAMILIES.get(text_name, _UNLISTED)
    wraps = config.get_text_config() is not config
    return replace(text, images=wraps, packs=own.packs and text.packs, reads_mask=own.reads_mask or text.reads_mask)
