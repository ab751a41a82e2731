"""Differential Gemma 2: soft caps, a query scale, and a sliding window by layer."""

from typing import Any

from transformers import Gemma2Config
from transformers.models.gemma2 import modeling_gemma2 as stock

from .diff_attention import DiffAttention
from .diff_config import DiffConfig
from .diff_model import declare_family


class DiffAttnGemma2Config(DiffConfig, Gemma2Config):
    model_type = "diffattn_gemma2"


class DiffGemma2Attention(DiffAttention, stock.Gemma2Attention):
    stock = stock

    def backend_options(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window, "softcap": self.attn_logit_softcapping}


declare_family(DiffAttnGemma2Config, DiffGemma2Attention, stock.Gemma2Model, stock.Gemma2ForCausalLM)
