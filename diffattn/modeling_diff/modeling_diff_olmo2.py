"""Differential OLMo 2: QK norms over all heads."""

from transformers import Olmo2Config
from transformers.models.olmo2 import modeling_olmo2 as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnOlmo2Config(DiffConfig, Olmo2Config):
    model_type = "diffattn_olmo2"


class DiffOlmo2Attention(DiffAttention, stock.Olmo2Attention):
    stock = stock
    qk_norm = "all"


declare_family(DiffAttnOlmo2Config, DiffOlmo2Attention, stock.Olmo2Model, stock.Olmo2ForCausalLM)
