"""Differential SmolLM3: some layers have no RoPE, which their `use_rope` tells."""

from transformers import SmolLM3Config
from transformers.models.smollm3 import modeling_smollm3 as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnSmolLM3Config(DiffConfig, SmolLM3Config):
    model_type = "diffattn_smollm3"


class DiffSmolLM3Attention(DiffAttention, stock.SmolLM3Attention):
    stock = stock
    window = "sliding_window"


declare_family(DiffAttnSmolLM3Config, DiffSmolLM3Attention, stock.SmolLM3Model, stock.SmolLM3ForCausalLM)
