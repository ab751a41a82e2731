"""Differential Granite: its own attention scale."""

from transformers import GraniteConfig
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.granite import modeling_granite as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import DiffBackbone, DiffHead, declare_family


class DiffAttnGraniteConfig(DiffConfig, GraniteConfig):
    model_type = "diffattn_granite"


class DiffGraniteAttention(DiffAttention, stock.GraniteAttention):
    stock = stock


class DiffGraniteModel(DiffBackbone, stock.GraniteModel):
    attention_class = DiffGraniteAttention


class DiffGraniteForCausalLM(DiffHead, stock.GraniteForCausalLM): ...


class DiffGraniteForSequenceClassification(
    DiffHead, GenericForSequenceClassification, stock.GranitePreTrainedModel
): ...


class DiffGraniteForTokenClassification(DiffHead, GenericForTokenClassification, stock.GranitePreTrainedModel): ...


declare_family(
    DiffAttnGraniteConfig,
    DiffGraniteModel,
    DiffGraniteForCausalLM,
    DiffGraniteForSequenceClassification,
    DiffGraniteForTokenClassification,
)
