"""Differential Mistral: one sliding window for all layers."""

from typing import Any

from transformers import MistralConfig
from transformers.models.mistral import modeling_mistral as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnMistralConfig(DiffConfig, MistralConfig):
    model_type = "diffattn_mistral"


class DiffMistralAttention(DiffAttention, stock.MistralAttention):
    stock = stock

    def backend_options(self) -> dict[str, Any]:
        return {"sliding_window": self.config.sliding_window}


declare_family(DiffAttnMistralConfig, DiffMistralAttention, stock.MistralModel, stock.MistralForCausalLM)
