"""Differential Qwen2: biases on Q, K and V, and a sliding window by layer."""

from transformers import Qwen2Config
from transformers.models.qwen2 import modeling_qwen2 as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnQwen2Config(DiffConfig, Qwen2Config):
    model_type = "diffattn_qwen2"


class DiffQwen2Attention(DiffAttention, stock.Qwen2Attention):
    stock = stock
    window = "sliding_window"


declare_family(DiffAttnQwen2Config, DiffQwen2Attention, stock.Qwen2Model, stock.Qwen2ForCausalLM)
