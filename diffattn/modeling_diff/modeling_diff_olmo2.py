"""Differential OLMo 2: QK norms over all heads."""

from transformers import Olmo2Config
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.olmo2 import modeling_olmo2 as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import DiffBackbone, DiffHead, declare_family


class DiffAttnOlmo2Config(DiffConfig, Olmo2Config):
    model_type = "diffattn_olmo2"


class DiffOlmo2Attention(DiffAttention, stock.Olmo2Attention):
    stock = stock
    qk_norm = "all"


class DiffOlmo2Model(DiffBackbone, stock.Olmo2Model):
    attention_class = DiffOlmo2Attention


class DiffOlmo2ForCausalLM(DiffHead, stock.Olmo2ForCausalLM): ...


class DiffOlmo2ForSequenceClassification(DiffHead, GenericForSequenceClassification, stock.Olmo2PreTrainedModel): ...


class DiffOlmo2ForTokenClassification(DiffHead, GenericForTokenClassification, stock.Olmo2PreTrainedModel): ...


declare_family(
    DiffAttnOlmo2Config,
    DiffOlmo2Model,
    DiffOlmo2ForCausalLM,
    DiffOlmo2ForSequenceClassification,
    DiffOlmo2ForTokenClassification,
)
