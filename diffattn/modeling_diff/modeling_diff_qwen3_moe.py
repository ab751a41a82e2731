"""Differential Qwen3 MoE: experts, and QK norms per head."""

from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe import modeling_qwen3_moe as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnQwen3MoeConfig(DiffConfig, Qwen3MoeConfig):
    model_type = "diffattn_qwen3_moe"


class DiffQwen3MoeAttention(DiffAttention, stock.Qwen3MoeAttention):
    stock = stock
    qk_norm = "head"
    window = "sliding_window"


declare_family(DiffAttnQwen3MoeConfig, DiffQwen3MoeAttention, stock.Qwen3MoeModel, stock.Qwen3MoeForCausalLM)
