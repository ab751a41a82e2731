"""What every family and variant must do. A new one is picked up from the package."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, DynamicCache, StaticCache

from diffattn.families import FAMILIES
from tests.support import tiny
from tests.support.reference import naive
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import EXACT, FP32, GRADIENT, assert_differs, assert_same

pytestmark = pytest.mark.parametrize(("family", "variant"), tiny.ALL)


@pytest.fixture
def model(zoo, family, variant):
    return load(zoo.perturbed(family, variant))


def test_conversion_starts_exact(zoo, family, variant):
    for dtype, tolerance in ((torch.float32, FP32), (torch.bfloat16, EXACT)):
        expected = logits(load(zoo.source(family), dtype=dtype))
        assert_same(logits(load(zoo.converted(family, variant), dtype=dtype)), expected, tolerance)
        assert_differs(logits(load(zoo.perturbed(family, variant), dtype=dtype)), expected)


def test_outputs_and_gradients_match_the_naive_reference(model):
    reference, ids = naive(model), token_ids()
    weights = torch.randn(*ids.shape, tiny.VOCABULARY, generator=torch.Generator().manual_seed(0))
    found, expected = model(ids).logits, reference(ids).logits
    assert_same(found, expected)
    for output in (found, expected):
        (output * weights).sum().backward()
    for (name, parameter), wanted in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert wanted.grad.abs().max() > 0, name
        if not (name.endswith("k_proj.bias") and wanted.grad.abs().max() < 1e-6):  # softmax cancels it without RoPE
            assert_same(parameter.grad, wanted.grad, GRADIENT, name)


def test_eager_agrees_and_gives_the_signed_map_of_each_source_head(zoo, model, family, variant):
    maps = {}
    expected = logits(naive(model, maps))
    output = load(zoo.perturbed(family, variant), "eager")(token_ids(), output_attentions=True)
    assert_same(output.logits, expected)
    for layer, found in enumerate(output.attentions):
        assert_same(found, torch.stack(maps[layer], dim=1))
    assert len(output.attentions) == 3
    assert min(found.min() for found in output.attentions) < -0.01


@pytest.mark.parametrize("static", [False, True])
def test_cached_decoding_matches_a_full_pass(model, static):
    ids = token_ids()
    cache = StaticCache(model.config, max_cache_len=20) if static else DynamicCache(config=model.config)
    pieces = [logits(model, piece, past_key_values=cache) for piece in ids.split([4, 1, 3, 1, 1, 1, 3], dim=1)]
    assert_same(torch.cat(pieces, dim=1), logits(model, ids))
    assert_differs(logits(model, ids[:, -3:]), pieces[-1])


def test_a_left_padded_batch_matches_single_rows(model):
    ids, mask = token_ids(), torch.ones(2, 14, dtype=torch.long)
    mask[0, :6] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    batch = logits(model, ids, attention_mask=mask, position_ids=positions)
    assert_same(batch[0, 6:], logits(model, ids[:1, 6:])[0])
    assert_same(batch[1], logits(model, ids[1:])[0])
    assert_differs(logits(model, ids)[0, 6:], batch[0, 6:])


def test_cache_bytes(zoo, model, family, variant):
    def cache_bytes(of):
        cache = DynamicCache()
        logits(of, past_key_values=cache)
        return sum(t.untyped_storage().nbytes() for layer in cache.layers for t in (layer.keys, layer.values))

    ratio = {"split": 1.5, "paper": 1.5, "shared": 1.0, "v2": 1.0}[variant]
    assert cache_bytes(model) == ratio * cache_bytes(load(zoo.source(family)))


def test_saving_and_loading_by_class_and_by_auto_class(zoo, model, family, variant, tmp_path):
    model.save_pretrained(tmp_path)
    stored, saved = (load_file(folder / "model.safetensors") for folder in (zoo.perturbed(family, variant), tmp_path))
    assert stored.keys() == saved.keys()
    assert all(torch.equal(stored[name], saved[name]) for name in stored)
    backend = model.config._attn_implementation
    for again in (FAMILIES[family].causal_lm.from_pretrained(tmp_path, attn_implementation=backend), load(tmp_path)):
        assert type(again) is FAMILIES[family].causal_lm
        assert_same(logits(again), logits(model), EXACT)
    backbone = AutoModel.from_pretrained(tmp_path, attn_implementation=backend)
    assert_same(backbone(token_ids()).last_hidden_state, model.model(token_ids()).last_hidden_state, EXACT)


def test_a_model_from_a_config_trains_with_independent_groups(family, variant):
    torch.manual_seed(0)
    model = FAMILIES[family].causal_lm(FAMILIES[family].config(**tiny.settings(family), diff_variant=variant))
    attention = model.model.layers[1].self_attn
    first = attention.qkv_proj.weight[:144] if attention.fused_qkv else attention.q_proj.weight
    assert abs(torch.cosine_similarity(attention.twin.q_proj.weight.flatten(), first.flatten(), dim=0)) < 0.1
    assert attention.twin.q_proj.weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.1)
    assert all(blend == 1 for name, blend in model.named_buffers() if name.endswith("norm_blend"))

    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-3), []
    before = {name: p.clone() for name, p in attention.named_parameters()}
    for _ in range(3):
        losses.append(model(token_ids(), labels=token_ids()).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert not [name for name, p in attention.named_parameters() if torch.equal(p, before[name])]
