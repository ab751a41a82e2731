"""Differential Mixtral: experts, and one sliding window for all layers."""

from transformers import MixtralConfig
from transformers.models.mixtral import modeling_mixtral as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnMixtralConfig(DiffConfig, MixtralConfig):
    model_type = "diffattn_mixtral"


class DiffMixtralAttention(DiffAttention, stock.MixtralAttention):
    stock = stock
    window = "config.sliding_window"


declare_family(DiffAttnMixtralConfig, DiffMixtralAttention, stock.MixtralModel, stock.MixtralForCausalLM)
