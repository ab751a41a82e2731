"""Differential Mistral: one sliding window for all layers."""

from transformers import MistralConfig
from transformers.models.mistral import modeling_mistral as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnMistralConfig(DiffConfig, MistralConfig):
    model_type = "diffattn_mistral"


class DiffMistralAttention(DiffAttention, stock.MistralAttention):
    stock = stock
    window = "config.sliding_window"


declare_family(DiffAttnMistralConfig, DiffMistralAttention, stock.MistralModel, stock.MistralForCausalLM)
