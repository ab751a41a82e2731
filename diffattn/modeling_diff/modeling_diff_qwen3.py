"""Differential Qwen3: QK norms per head."""

from typing import Any

from transformers import Qwen3Config
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.qwen3 import modeling_qwen3 as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import DiffBackbone, DiffHead, declare_family


class DiffAttnQwen3Config(DiffConfig, Qwen3Config):
    model_type = "diffattn_qwen3"


class DiffQwen3Attention(DiffAttention, stock.Qwen3Attention):
    stock = stock
    qk_norm = "head"

    def backend_options(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}


class DiffQwen3Model(DiffBackbone, stock.Qwen3Model):
    attention_class = DiffQwen3Attention


class DiffQwen3ForCausalLM(DiffHead, stock.Qwen3ForCausalLM): ...


class DiffQwen3ForSequenceClassification(DiffHead, GenericForSequenceClassification, stock.Qwen3PreTrainedModel): ...


class DiffQwen3ForTokenClassification(DiffHead, GenericForTokenClassification, stock.Qwen3PreTrainedModel): ...


declare_family(
    DiffAttnQwen3Config,
    DiffQwen3Model,
    DiffQwen3ForCausalLM,
    DiffQwen3ForSequenceClassification,
    DiffQwen3ForTokenClassification,
)
