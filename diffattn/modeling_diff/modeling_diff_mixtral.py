"""Differential Mixtral: experts, and one sliding window for all layers."""

from typing import Any

from transformers import MixtralConfig
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.mixtral import modeling_mixtral as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import DiffBackbone, DiffHead, declare_family


class DiffAttnMixtralConfig(DiffConfig, MixtralConfig):
    model_type = "diffattn_mixtral"


class DiffMixtralAttention(DiffAttention, stock.MixtralAttention):
    stock = stock

    def backend_options(self) -> dict[str, Any]:
        return {"sliding_window": self.config.sliding_window}


class DiffMixtralModel(DiffBackbone, stock.MixtralModel):
    attention_class = DiffMixtralAttention


class DiffMixtralForCausalLM(DiffHead, stock.MixtralForCausalLM): ...


class DiffMixtralForSequenceClassification(
    DiffHead, GenericForSequenceClassification, stock.MixtralPreTrainedModel
): ...


class DiffMixtralForTokenClassification(DiffHead, GenericForTokenClassification, stock.MixtralPreTrainedModel): ...


declare_family(
    DiffAttnMixtralConfig,
    DiffMixtralModel,
    DiffMixtralForCausalLM,
    DiffMixtralForSequenceClassification,
    DiffMixtralForTokenClassification,
)
