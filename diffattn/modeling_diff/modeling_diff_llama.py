"""Differential Llama."""

from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnLlamaConfig(DiffConfig, LlamaConfig):
    model_type = "diffattn_llama"


class DiffLlamaAttention(DiffAttention, stock.LlamaAttention):
    stock = stock


declare_family(DiffAttnLlamaConfig, DiffLlamaAttention, stock.LlamaModel, stock.LlamaForCausalLM)
