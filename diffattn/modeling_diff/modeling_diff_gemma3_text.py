"""Differential Gemma 3 (text): QK norms per head, a query scale, and a window and RoPE base by layer."""

from transformers import Gemma3TextConfig
from transformers.models.gemma3 import modeling_gemma3 as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnGemma3TextConfig(DiffConfig, Gemma3TextConfig):
    model_type = "diffattn_gemma3_text"


class DiffGemma3Attention(DiffAttention, stock.Gemma3Attention):
    stock = stock
    qk_norm = "head"
    window = "sliding_window"


declare_family(DiffAttnGemma3TextConfig, DiffGemma3Attention, stock.Gemma3TextModel, stock.Gemma3ForCausalLM)
