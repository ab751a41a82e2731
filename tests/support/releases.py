"""The shapes of real releases. The facts are those of their `config.json`, as `ai-dynamo/aiconfigurator` collects them.

Gemma 4 E2B has the defaults of Transformers' own config classes. A setting that equals the class's default may be
left out.
"""

import json
import re

from tests.support.configs import VOCABULARY

SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size".split()
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4, "group_size": 32, "symmetric": True}}},
}


def text(model_type, sizes, context, **others):
    shape = {key: size for key, size in zip(SIZES, sizes, strict=True) if size}
    return {"model_type": model_type, **shape, "max_position_embeddings": context, "dtype": "bfloat16", **others}


def wrapped(model_type, language_model, **others):
    return {"model_type": model_type, "text_config": language_model, "dtype": "bfloat16", **others}


def yarn(factor, **others):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 4096, **others}


def llama3(factor, high):
    scaling = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": high}
    return {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 8192, **scaling}


def latent(experts, query_rank=1536, nope=128, values=128, **others):
    attention = {"q_lora_rank": query_rank, "kv_lora_rank": 512, "qk_nope_head_dim": nope, "qk_rope_head_dim": 64}
    routing = {"n_routed_experts": experts, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    return {**attention, **routing, "v_head_dim": values, "n_shared_experts": 1, "first_k_dense_replace": 3, **others}


def qwen3_5(model_type, sizes, value_heads, **others):
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    own = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": value_heads, **others}
    own["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, **rope}
    own["layer_types"] = (["linear_attention"] * 3 + ["full_attention"]) * (sizes[0] // 4)
    return wrapped(model_type, text(f"{model_type}_text", sizes, 262144, **own), vision_config=QWEN_TOWER)


DEEPSEEK = latent(256, n_group=8, topk_group=4, rope_parameters=yarn(40.0, mscale=1.0, mscale_all_dim=1.0))
DEEPSEEK_SIZES = (61, 7168, 18432, 128, 128, 129280)
UNGROUPED = {"n_group": 1, "topk_group": 1}
QWEN_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "out_hidden_size": 4096}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA4_HEADS = {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
RELEASES = {
    "Llama-3.1-8B": text("llama", (32, 4096, 14336, 32, 8, 128256), 131072, rope_parameters=llama3(8.0, 4.0)),
    "Llama-3.1-70B": text("llama", (80, 8192, 28672, 64, 8, 128256), 131072, rope_parameters=llama3(8.0, 4.0)),
    "Llama-4-Scout": wrapped(
        "llama4",
        text("llama4_text", (48, 5120, 8192, 40, 8, 202048), 10485760, rope_parameters=llama3(16.0, 1.0), head_dim=128),
    ),
    "Qwen3-8B": text("qwen3", (36, 4096, 12288, 32, 8, 151936), 40960, head_dim=128),
    "Qwen3-32B-FP8": text("qwen3", (64, 5120, 25600, 64, 8, 151936), 40960, head_dim=128, quantization_config=FP8),
    "Qwen3-VL-8B": wrapped(
        "qwen3_vl",
        text("qwen3_vl_text", (36, 4096, 12288, 32, 8, 151936), 262144, head_dim=128),
        vision_config=QWEN_TOWER,
    ),
    "Qwen3.5-27B": qwen3_5("qwen3_5", (64, 5120, 17408, 24, 4, 248320), 48),
    "Qwen3.5-35B-A3B": qwen3_5(
        "qwen3_5_moe", (40, 2048, None, 16, 2, 248320), 32, num_experts=256, moe_intermediate_size=512
    ),
    "DeepSeek-V3": text("deepseek_v3", DEEPSEEK_SIZES, 163840, **DEEPSEEK, quantization_config=FP8),
    "DeepSeek-V3.2": text(
        "deepseek_v32", DEEPSEEK_SIZES, 163840, **DEEPSEEK, index_n_heads=64, index_topk=2048, quantization_config=FP8
    ),
    "GLM-5": text("glm_moe_dsa", (78, 6144, 12288, 64, 64, 154880), 202752, **latent(256, 2048, 192, 256, **UNGROUPED)),
    "Kimi-K2.5": wrapped(
        "kimi_k25",
        text("kimi_k2", (61, 7168, 18432, 64, 64, 163840), 262144, quantization_config=INT4)
        | latent(384, first_k_dense_replace=1, **UNGROUPED),
        vision_config={"_attn_implementation": "flash_attention_2"},
        tie_word_embeddings=False,
    ),
    "MiMo-V2-Flash": text(
        "mimo_v2_flash",
        (48, 4096, 16384, 64, 4, 152576),
        262144,
        **{"head_dim": 192, "v_head_dim": 128, "sliding_window": 128, "attention_value_scale": 0.707},
        **{"n_routed_experts": 256, "moe_intermediate_size": 2048, "quantization_config": FP8},
    ),
    "MiniMax-M2.7": text(
        "minimax_m2", (62, 3072, 1536, 48, 8, 200064), 204800, head_dim=128, rotary_dim=64, quantization_config=FP8
    ),
    "Gemma-4-26B-A4B": wrapped(
        "gemma4",
        text("gemma4_text", (30, 2816, 2112, 16, 8, 262144), 262144, **GEMMA4_HEADS, **GEMMA4_EXPERTS)
        | {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "final_logit_softcapping": 30.0}
        | {"use_bidirectional_attention": "vision"},
        vision_config={"hidden_size": 1152, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72},
    ),
    "Gemma-4-E2B": wrapped("gemma4", {"model_type": "gemma4_text"}, vision_config={}, audio_config={}),
    "Nemotron-3-Nano": text(
        "nemotron_h",
        (None, 2688, 1856, 32, 2, 131072),
        262144,
        **{"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", "head_dim": 128, "mamba_num_heads": 64},
        **{"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856},
    ),
    "gpt-oss-20b": text(
        "gpt_oss", (24, 2880, 2880, 64, 8, 201088), 131072, num_local_experts=32, rope_parameters=yarn(32.0)
    ),
    "SmolVLM-256M": wrapped(
        "idefics3",
        text("llama", (30, 576, 1536, 9, 3, 49280), 8192, head_dim=64),
        vision_config={"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16},
        scale_factor=4,
    ),
}
DEEPSEEK_V4 = text("deepseek_v4", (43, 4096, None, 64, 1, 129280), 1048576, head_dim=512, quantization_config=FP8)

_WIDTHS = r"(\w+_)?intermediate_size(_mlp)?|(q|kv)_lora_rank|\w*_(hidden_size|proj_dims)|(\w+_)?(in|out)put_dim"
_DEPTH = 6  # enough for each kind of layer in all of them


def shrunk(config):
    """A whole config with less depth and width. The heads, their size and the number of experts stay."""
    small = _narrowed(json.loads(config.to_json_string(use_diff=False)), is_text=True)
    return json.loads(json.dumps(small))


def _narrowed(settings, is_text):
    depth, heads = settings.get("num_hidden_layers"), settings.get("num_attention_heads") or settings.get("num_heads")
    small = {}
    for key, value in settings.items():
        if key == "quantization_config":
            continue
        if key.endswith("_config") and isinstance(value, dict) and key != "per_layer_config":
            value = _narrowed(value, key == "text_config")
        elif key == "per_layer_config":
            value = {layer: own for layer, own in value.items() if int(layer) < _DEPTH}
        elif key in ("num_hidden_layers", "depth"):
            value = _DEPTH if is_text else 1
        elif isinstance(value, list) and len(value) > _DEPTH and len(value) == (depth or len(value)):
            value = value[:_DEPTH]
        elif key in ("moe_layers", "deepstack_visual_indexes"):
            value = []
        elif key == "hidden_size" and heads:
            value = heads * (-(-64 // (8 * heads)) * 8 if not is_text else 2 if heads > 30 else 8)
        elif key.startswith("vocab_size"):
            value = VOCABULARY
        elif re.fullmatch(_WIDTHS, key) and value:
            value = 32
        elif re.fullmatch(r"\w+_token_(id|index)", key) and value is not None:
            value = 2 if key[:3] in ("bos", "eos", "pad") else VOCABULARY - 1
        small[key] = value
    return small
