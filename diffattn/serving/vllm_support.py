"""Which converted models vLLM can serve.

vLLM's Transformers backend runs a family's own code, but replaces its attention, norms, experts and head. For some
families that silently gives other logits. So only those are served for which `make test-engines` shows otherwise.
"""

from importlib import import_module
from typing import Any

from packaging.version import Version

from diffattn.errors import CheckpointError
from diffattn.modeling_diff.diff_families import family_of, source_type

OLDEST_VLLM = "0.32"
SERVED = """
    apertus arcee bitnet cohere cohere2 cohere2_moe cwm dots1 ernie4_5 ernie4_5_moe exaone4 exaone_moe flex_olmo gemma
    gemma2 gemma3_text glm glm4 glm4_moe gpt_neox helium hunyuan_v1_dense hunyuan_v1_moe jais2 llama mellum ministral
    ministral3 mistral mixtral nanochat nemotron olmo olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe
    seed_oss smollm3 solar_open starcoder2 vaultgemma
""".split()
WRAPPERS = ["llava"]


def require_servable(vllm_config: Any) -> None:
    config = vllm_config.model_config.hf_config
    version = import_module("vllm").__version__
    if Version(version) < Version(OLDEST_VLLM):
        reason: str | None = f"the plugin needs vLLM {OLDEST_VLLM} or later, and this is {version}"
    else:
        reason = obstacle(config, vllm_config.parallel_config.tensor_parallel_size)
    if reason:
        exports = family_of(config).folds and config.variant.exports_to == "stock"
        export = "`diffattn export --to stock`, which is exact, or of " if exports else ""
        raise CheckpointError(
            f"vLLM cannot serve this model, because {reason}. Give it the result of {export}`diffattn collapse --all`, "
            "which is approximate. Or use `diffattn serve`."
        )


def obstacle(config: Any, ranks: int = 1) -> str | None:
    """It builds no model, since vLLM changes a model's classes so that only it can build them."""
    text, family = config.get_text_config(), family_of(config)
    for name, known in ((source_type(text), SERVED), (source_type(config), SERVED + WRAPPERS)):
        if name not in known:
            return f"its Transformers backend is not known to give the right logits for {name}"
    if family.images and any(key.endswith("experts") for key in vars(text)):
        return "the plugin does not take experts within a model that sees images"
    if any(kind in str(getattr(text, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its positions are scaled by the longest sequence in a batch, so requests would change each other"
    styles = {style for name, style in (text.base_model_tp_plan or {}).items() if name.endswith(f".{family.queries}")}
    if ranks > 1 and (styles != {"colwise"} or family.wide_norm or family.fused):
        return f"the heads of {source_type(text)} cannot be divided among tensor-parallel ranks"
    groups = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    return f"its {groups} KV heads cannot be divided among {ranks} ranks" if groups % ranks else None
