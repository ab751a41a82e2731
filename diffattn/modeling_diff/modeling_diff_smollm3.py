"""Differential SmolLM3: some layers have no RoPE, which their `use_rope` tells."""

from typing import Any

from transformers import SmolLM3Config
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.smollm3 import modeling_smollm3 as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import DiffBackbone, DiffHead, declare_family


class DiffAttnSmolLM3Config(DiffConfig, SmolLM3Config):
    model_type = "diffattn_smollm3"


class DiffSmolLM3Attention(DiffAttention, stock.SmolLM3Attention):
    stock = stock

    def backend_options(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}


class DiffSmolLM3Model(DiffBackbone, stock.SmolLM3Model):
    attention_class = DiffSmolLM3Attention


class DiffSmolLM3ForCausalLM(DiffHead, stock.SmolLM3ForCausalLM): ...


class DiffSmolLM3ForSequenceClassification(
    DiffHead, GenericForSequenceClassification, stock.SmolLM3PreTrainedModel
): ...


class DiffSmolLM3ForTokenClassification(DiffHead, GenericForTokenClassification, stock.SmolLM3PreTrainedModel): ...


declare_family(
    DiffAttnSmolLM3Config,
    DiffSmolLM3Model,
    DiffSmolLM3ForCausalLM,
    DiffSmolLM3ForSequenceClassification,
    DiffSmolLM3ForTokenClassification,
)
