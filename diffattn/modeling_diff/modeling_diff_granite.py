"""Differential Granite: its own attention scale."""

from transformers import GraniteConfig
from transformers.models.granite import modeling_granite as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnGraniteConfig(DiffConfig, GraniteConfig):
    model_type = "diffattn_granite"


class DiffGraniteAttention(DiffAttention, stock.GraniteAttention):
    stock = stock


declare_family(DiffAttnGraniteConfig, DiffGraniteAttention, stock.GraniteModel, stock.GraniteForCausalLM)
