"""Differential Phi-3: a fused QKV projection and partial RoPE."""

from transformers import Phi3Config
from transformers.models.phi3 import modeling_phi3 as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnPhi3Config(DiffConfig, Phi3Config):
    model_type = "diffattn_phi3"


class DiffPhi3Attention(DiffAttention, stock.Phi3Attention):
    stock = stock
    fused_qkv = True
    window = "config.sliding_window"


declare_family(DiffAttnPhi3Config, DiffPhi3Attention, stock.Phi3Model, stock.Phi3ForCausalLM)
