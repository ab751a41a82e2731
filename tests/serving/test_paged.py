"""What the vLLM plugin does by itself, with plain attention in the place of vLLM's."""

import pytest
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig

from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.serving.vllm_attention import paged_class
from diffattn.serving.vllm_support import obstacle
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import assert_differs, assert_same


def plain_attention(scale, num_heads, num_kv_heads, head_size, head_size_v=None):
    def attend(q, k, v):
        shapes = [(num_heads, head_size), (num_kv_heads, head_size), (num_kv_heads, head_size_v or head_size)]
        heads = (x.unflatten(1, shape).transpose(0, 1) for x, shape in zip((q, k, v), shapes, strict=True))
        output = scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=True)
        return output.transpose(0, 1).flatten(1)

    return attend


@pytest.mark.parametrize(("variant", "joins_keys"), [*((v, False) for v in VARIANTS), ("split", True), ("paper", True)])
def test_one_call_gives_both_maps(zoo, variant, joins_keys):
    model, ids = load(zoo.perturbed("llama", variant)), token_ids(1)
    expected = logits(model, ids)
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.__class__ = paged_class(type(attention))
        attention.joins_keys = joins_keys
        shape = attention.paged_shape(9, 3)
        attention.attn = plain_attention(attention.scaling, **shape)
    assert_same(logits(model, ids, use_cache=False), expected)
    assert_differs(expected, logits(load(zoo.source("llama")), ids))
    cached = shape["num_kv_heads"] * (shape["head_size"] + shape.get("head_size_v", shape["head_size"]))
    assert cached / (3 * 2 * 16) == (1.5 if joins_keys else 2 if VARIANTS[variant].splits_keys else 1)


@pytest.mark.parametrize(
    ("family", "ranks", "words"),
    [
        ("llama", 3, None),
        ("llama", 2, "3 KV heads cannot be divided"),
        ("phi3", 3, "tensor-parallel"),
        ("granite", 1, "right logits for granite"),
        ("gemma3", 1, "right logits for gemma3"),
    ],
)
def test_what_cannot_work_is_named(zoo, family, ranks, words):
    found = obstacle(AutoConfig.from_pretrained(zoo.converted(family)), ranks)
    assert words in found if words else found is None


def test_a_wrapper_is_served_unless_it_has_experts(zoo):
    config = AutoConfig.from_pretrained(zoo.converted("llava"))
    assert obstacle(config) is None
    config.text_config = AutoConfig.for_model("qwen3_moe")
    assert "experts" in obstacle(config)
