"""Tiny configs whose awkward settings bite: odd head counts, short windows, low caps, scales other than one."""

import json
from dataclasses import fields

from transformers import CONFIG_MAPPING

from diffattn.modeling_diff.diff_families import FAMILIES

VOCABULARY = 384
IMAGE, IMAGE_START = VOCABULARY - 1, VOCABULARY - 2  # tokens


def rope(**parameters):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, **parameters}}


COMMON = {
    **{"vocab_size": VOCABULARY, "hidden_size": 72, "intermediate_size": 64, "num_hidden_layers": 3},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 16, "max_position_embeddings": 256},
    **{"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2, "rms_norm_eps": 1e-3},
    **rope(),
}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
# The families of format 1. The tests of backends, tools and commands go through these.
FIRST = {
    "llama": {"attention_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {"use_sliding_window": True, "attention_bias": True, **MIXED},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0, "query_pre_attn_scalar": 7, **MIXED},
    "gemma3_text": {
        "query_pre_attn_scalar": 7,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
        },
        **MIXED,
    },
    "phi3": {"sliding_window": 5, **rope(partial_rotary_factor=0.5)},
    "smollm3": {"no_rope_layers": [1, 0, 1], "use_sliding_window": True, **MIXED},
    "olmo2": {"attention_bias": True},
    "granite": {
        "attention_multiplier": 0.4,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 3.0,
    },
    "mixtral": {"sliding_window": 5, "num_local_experts": 3, "num_experts_per_tok": 2, "router_jitter_noise": 0.0},
    "qwen3_moe": {
        **{"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [1]},
        **{"use_sliding_window": True, "sliding_window": 5},
    },
}

# Any other family gets those of these settings that its config has.
WHERE_KNOWN = {
    **{key: value for key, value in COMMON.items() if key != "rope_parameters"},
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "n_shared_experts", "num_dense_layers"), 1),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 32),
    **{"q_lora_rank": 24, "kv_lora_rank": 20, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12},
    **{"logit_scale": 0.6, "logits_scaling": 3.0, "final_logit_softcapping": 9.0},
    **{"attention_bias": True, "use_qk_norm": True, "attention_multiplier": 0.4, "query_pre_attn_scalar": 7},
    **dict.fromkeys(("attention_dropout", "residual_dropout", "attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0),
    **{"mamba_n_heads": 9, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8, "use_mamba_kernels": False},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
WINDOWS = "cohere2 cohere2_moe cwm exaone4 exaone_moe gemma4_text gpt_oss ministral olmo3 vaultgemma".split()
LINEAR = {"layer_types": ["full_attention", "linear_attention", "full_attention"]}
CONVOLVED = {"layer_types": ["full_attention", "conv", "full_attention"]}
SPARSE = {"num_key_value_heads": 9, "index_n_heads": 8, "index_head_dim": 16, "index_topk": 6}
SECTIONS = rope(mrope_section=[2, 1, 1])
TRAITS = {
    **dict.fromkeys(WINDOWS, MIXED),
    **{name: {"num_key_value_heads": 9} for name, family in FAMILIES.items() if family.queries == "q_b_proj"},
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), LINEAR),
    **dict.fromkeys(("lfm2", "lfm2_moe"), CONVOLVED),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), SECTIONS),
    "bamba": {"attn_layer_indices": [0, 2]},
    "deepseek_v2": {"num_key_value_heads": 9, "q_lora_rank": None},
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), SPARSE),
    "mimo_v2_flash": {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 24, **MIXED},
    "gemma4_text": {
        **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 5},
        **{"global_head_dim": 8, "num_global_key_value_heads": 1, "attention_k_eq_v": True, "num_kv_shared_layers": 1},
        **{"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    },
    "gpt2": {"n_embd": 72, "n_layer": 3, "n_head": 9, "n_positions": 512, "scale_attn_by_inverse_layer_idx": True},
    "granitemoehybrid": {"layer_types": ["attention", "mamba", "attention"]},
    "helium": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "mamba_dt_rank": 4},
    "llama4_text": {
        "intermediate_size_mlp": 32,
        "no_rope_layers": [1, 0, 1],
        "attention_chunk_size": 64,
    },
    "nemotron_h": {
        **{"layers_block_type": ["attention", "mamba", "moe", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 8},
        **{"n_groups": 1, "ssm_state_size": 8, "chunk_size": 8, "moe_shared_expert_intermediate_size": 32},
        "time_step_min": 1e-9,  # which Transformers 5.17 applies to a prompt, and not in decoding
    },
    "youtu": {"num_key_value_heads": 9, "pad_token_id": None},  # loading would zero that token's row
    "phi": {"qk_layernorm": True},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SQUARE = TOWER | {"image_size": 8, "patch_size": 4}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
GEMMA4_TOWER["position_embedding_size"] = 4
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 72,
}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
QWEN_TOKENS = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START, "video_token_id": IMAGE - 2}
TOKEN = {"image_token_index": IMAGE}
# By wrapper: the type of its language model, its vision tower, and its own settings.
WRAPPERS = {
    "gemma3": ("gemma3_text", SQUARE, TOKEN | {"mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_text", GEMMA4_TOWER, {"image_token_id": IMAGE}),
    "llama4": (
        "llama4_text",
        SQUARE
        | {
            "image_size": 16,
            "intermediate_size": 64,
            "vision_output_dim": 16,
            "projector_input_dim": 16,
            "projector_output_dim": 16,
        },
        TOKEN,
    ),
    "llava": ("qwen3", SQUARE | {"model_type": "clip_vision_model"}, TOKEN | {"vision_feature_layer": -1}),
    "mistral3": ("ministral3", SQUARE | {"model_type": "pixtral", "head_dim": 8, "patch_size": 2}, TOKEN),
    "qwen2_vl": (
        "qwen2_vl_text",
        {"depth": 1, "embed_dim": 16, "num_heads": 2, "patch_size": 2, "hidden_size": 72},
        QWEN_TOKENS,
    ),
    "qwen2_5_vl": ("qwen2_5_vl_text", QWEN_TOWER | {"fullatt_block_indexes": [0]}, QWEN_TOKENS),
    **{
        name: (f"{name}_text", QWEN3_TOWER, QWEN_TOKENS)
        for name in ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    },
}


def settings(family, **changes):
    if family in WRAPPERS:
        text, tower, own = WRAPPERS[family]
        found = {"text_config": settings(text, **changes) | {"model_type": text}, "vision_config": tower, **own}
    elif family in FIRST:
        found = COMMON | FIRST[family] | changes
    else:
        known = {field.name for field in fields(CONFIG_MAPPING[family])}
        found = {key: value for key, value in WHERE_KNOWN.items() if key in known} | TRAITS.get(family, {}) | changes
    return json.loads(json.dumps(found))
