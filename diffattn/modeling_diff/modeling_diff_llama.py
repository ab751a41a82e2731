"""Differential Llama."""

from transformers import LlamaConfig
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.llama import modeling_llama as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import DiffBackbone, DiffHead, declare_family


class DiffAttnLlamaConfig(DiffConfig, LlamaConfig):
    model_type = "diffattn_llama"


class DiffLlamaAttention(DiffAttention, stock.LlamaAttention):
    stock = stock


class DiffLlamaModel(DiffBackbone, stock.LlamaModel):
    attention_class = DiffLlamaAttention


class DiffLlamaForCausalLM(DiffHead, stock.LlamaForCausalLM): ...


class DiffLlamaForSequenceClassification(DiffHead, GenericForSequenceClassification, stock.LlamaPreTrainedModel): ...


class DiffLlamaForTokenClassification(DiffHead, GenericForTokenClassification, stock.LlamaPreTrainedModel): ...


declare_family(
    DiffAttnLlamaConfig,
    DiffLlamaModel,
    DiffLlamaForCausalLM,
    DiffLlamaForSequenceClassification,
    DiffLlamaForTokenClassification,
)
