"""Differential Qwen3: QK norms per head."""

from transformers import Qwen3Config
from transformers.models.qwen3 import modeling_qwen3 as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnQwen3Config(DiffConfig, Qwen3Config):
    model_type = "diffattn_qwen3"


class DiffQwen3Attention(DiffAttention, stock.Qwen3Attention):
    stock = stock
    qk_norm = "head"
    window = "sliding_window"


declare_family(DiffAttnQwen3Config, DiffQwen3Attention, stock.Qwen3Model, stock.Qwen3ForCausalLM)
