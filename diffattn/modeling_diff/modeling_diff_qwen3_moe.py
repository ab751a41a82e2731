"""Differential Qwen3 MoE: experts, and QK norms per head."""

from typing import Any

from transformers import Qwen3MoeConfig
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.qwen3_moe import modeling_qwen3_moe as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import DiffBackbone, DiffHead, declare_family


class DiffAttnQwen3MoeConfig(DiffConfig, Qwen3MoeConfig):
    model_type = "diffattn_qwen3_moe"


class DiffQwen3MoeAttention(DiffAttention, stock.Qwen3MoeAttention):
    stock = stock
    qk_norm = "head"

    def backend_options(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}


class DiffQwen3MoeModel(DiffBackbone, stock.Qwen3MoeModel):
    attention_class = DiffQwen3MoeAttention


class DiffQwen3MoeForCausalLM(DiffHead, stock.Qwen3MoeForCausalLM): ...


class DiffQwen3MoeForSequenceClassification(
    DiffHead, GenericForSequenceClassification, stock.Qwen3MoePreTrainedModel
): ...


class DiffQwen3MoeForTokenClassification(DiffHead, GenericForTokenClassification, stock.Qwen3MoePreTrainedModel): ...


declare_family(
    DiffAttnQwen3MoeConfig,
    DiffQwen3MoeModel,
    DiffQwen3MoeForCausalLM,
    DiffQwen3MoeForSequenceClassification,
    DiffQwen3MoeForTokenClassification,
)
