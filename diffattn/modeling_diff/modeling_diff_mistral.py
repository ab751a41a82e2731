"""Differential Mistral: one sliding window for all layers."""

from typing import Any

from transformers import MistralConfig
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.mistral import modeling_mistral as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import DiffBackbone, DiffHead, declare_family


class DiffAttnMistralConfig(DiffConfig, MistralConfig):
    model_type = "diffattn_mistral"


class DiffMistralAttention(DiffAttention, stock.MistralAttention):
    stock = stock

    def backend_options(self) -> dict[str, Any]:
        return {"sliding_window": self.config.sliding_window}


class DiffMistralModel(DiffBackbone, stock.MistralModel):
    attention_class = DiffMistralAttention


class DiffMistralForCausalLM(DiffHead, stock.MistralForCausalLM): ...


class DiffMistralForSequenceClassification(
    DiffHead, GenericForSequenceClassification, stock.MistralPreTrainedModel
): ...


class DiffMistralForTokenClassification(DiffHead, GenericForTokenClassification, stock.MistralPreTrainedModel): ...


declare_family(
    DiffAttnMistralConfig,
    DiffMistralModel,
    DiffMistralForCausalLM,
    DiffMistralForSequenceClassification,
    DiffMistralForTokenClassification,
)
