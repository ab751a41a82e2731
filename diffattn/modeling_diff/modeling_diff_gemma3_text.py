"""Differential Gemma 3 (text): QK norms per head, a query scale, and a window and RoPE base by layer."""

from typing import Any

from transformers import Gemma3TextConfig
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.gemma3 import modeling_gemma3 as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import DiffBackbone, DiffHead, declare_family


class DiffAttnGemma3TextConfig(DiffConfig, Gemma3TextConfig):
    model_type = "diffattn_gemma3_text"


class DiffGemma3Attention(DiffAttention, stock.Gemma3Attention):
    stock = stock
    qk_norm = "head"

    def backend_options(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}


class DiffGemma3TextModel(DiffBackbone, stock.Gemma3TextModel):
    attention_class = DiffGemma3Attention


class DiffGemma3ForCausalLM(DiffHead, stock.Gemma3ForCausalLM): ...


class DiffGemma3TextForSequenceClassification(
    DiffHead, GenericForSequenceClassification, stock.Gemma3PreTrainedModel
): ...


class DiffGemma3TextForTokenClassification(DiffHead, GenericForTokenClassification, stock.Gemma3PreTrainedModel): ...


declare_family(
    DiffAttnGemma3TextConfig,
    DiffGemma3TextModel,
    DiffGemma3ForCausalLM,
    DiffGemma3TextForSequenceClassification,
    DiffGemma3TextForTokenClassification,
)
