"""What every family and variant must do. A new one is picked up from the package."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModel, DynamicCache, StaticCache

import diffattn
from diffattn.core.families import Layout
from diffattn.modeling_diff.diff_mix import GroupMix, PaperMix
from tests.support import tiny
from tests.support.cases import every_pair
from tests.support.reference import naive
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import EXACT, FP32, GRADIENT, assert_differs, assert_same

pytestmark = every_pair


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
    layout = Layout(model)
    for (name, parameter), wanted in zip(model.named_parameters(), reference.parameters(), strict=True):
        if layout.in_attention(name) and layout.takes_gradients(name) and not name.endswith("bias"):
            assert wanted.grad.abs().max() > 0, name
        # Text does not reach a vision tower, and without RoPE the softmax cancels a bias on the keys.
        if wanted.grad is not None and wanted.grad.abs().max() > 1e-4:
            assert_same(parameter.grad, wanted.grad, GRADIENT, name)


def test_eager_agrees_and_gives_the_signed_map_of_each_source_head(zoo, model, family, variant):
    maps = {}
    expected = logits(naive(model, maps))
    output = load(zoo.perturbed(family, variant), "eager")(token_ids(), output_attentions=True)
    assert_same(output.logits, expected)
    for found, heads in zip(output.attentions, maps.values(), strict=True):
        assert_same(found, torch.stack(heads, dim=1))
    # A second map that added nothing would leave no negative weight. Two variants start too low to show that.
    strong = load(zoo.perturbed(family, variant), "eager")
    for mix in strong.modules():
        if isinstance(mix, PaperMix):
            mix.lambda_init = 0.7
        elif isinstance(mix, GroupMix):
            mix.g.data += 1
    assert min(found.min() for found in strong(token_ids(), output_attentions=True).attentions) < -0.01


@pytest.mark.parametrize("static", [False, True])
def test_cached_decoding_matches_a_full_pass(model, static):
    ids = token_ids()
    lengths = [4, 1, 3, 1, 1, 1, 3] if Layout(model).family.packs else [8, 1, 1, 1, 1, 1, 1]  # as `generate` does
    cache = StaticCache(model.config, max_cache_len=20) if static else DynamicCache(config=model.config)
    places = torch.arange(14)[None].split(lengths, dim=1) if "bamba" in model.config.model_type else [None] * 7
    pieces = [  # Bamba does not work its positions out from the cache
        logits(model, piece, past_key_values=cache, position_ids=positions)
        for piece, positions in zip(ids.split(lengths, dim=1), places, strict=True)
    ]
    assert_same(torch.cat(pieces, dim=1), logits(model, ids))
    assert_differs(logits(model, ids[:, -lengths[-1] :]), pieces[-1])


def test_a_left_padded_batch_matches_single_rows(model):
    ids, mask = token_ids(), torch.ones(2, 14, dtype=torch.long)
    mask[0, :6] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    batch = logits(model, ids, attention_mask=mask, position_ids=positions)
    assert_same(batch[0, 6:], logits(model, ids[:1, 6:])[0])
    assert_same(batch[1], logits(model, ids[1:])[0])
    assert_differs(logits(model, ids)[0, 6:], batch[0, 6:])


def test_padded_generation_with_a_cache_follows_full_passes(model):
    ids, mask = token_ids(), torch.ones(2, 14, dtype=torch.long)
    mask[0, :6] = 0
    options = {"do_sample": False, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=mask, max_new_tokens=3, **options)
    for row, start in enumerate((6, 0)):
        assert_same(torch.stack(output.logits)[:, row], logits(model, output.sequences[row, None, start:-1])[0, -3:])


def test_a_step_of_a_users_lora_moves_both_groups(model):
    before, heads = logits(model), Layout(model).heads(0)
    targets = {heads.queries, *model.config.variant.twins(heads)}
    in_language_model = rf"{Layout(model).stack}\..*\.({'|'.join(targets)})"
    adapted = get_peft_model(model, LoraConfig(target_modules=in_language_model, modules_to_save=["diff_mix"]))
    adapted(token_ids(), labels=token_ids()).loss.backward()
    moved = [name for name, p in adapted.named_parameters() if p.grad is not None and p.grad.any()]
    assert all(any(part in name for name in moved) for part in (".twin.q_", f".{heads.queries}.lora_B", ".diff_mix."))
    torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], lr=0.03).step()
    after = logits(adapted)
    assert_differs(after, before)
    assert_same(logits(adapted.merge_and_unload()), after)


def test_cache_bytes(zoo, model, family, variant):
    def cache_bytes(of):
        cache = DynamicCache(config=of.config)
        logits(of, token_ids(1, 3), past_key_values=cache)
        held = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
        return sum(tensor.untyped_storage().nbytes() for tensor in held if tensor is not None) // 3

    with_two_keys = 5 / 3 if family == "mimo_v2_flash" else 1.5  # its keys are twice as wide as its values
    ratio = with_two_keys if variant in ("split", "paper") else 1
    assert cache_bytes(model) == ratio * cache_bytes(load(zoo.source(family)))
    assert cache_bytes(model) == diffattn.inspect(zoo.perturbed(family, variant)).cache_bytes_per_token


def test_saving_and_loading_by_class_and_by_auto_class(zoo, model, family, variant, tmp_path):
    model.save_pretrained(tmp_path)
    stored, saved = (load_file(folder / "model.safetensors") for folder in (zoo.perturbed(family, variant), tmp_path))
    assert stored.keys() == saved.keys()
    assert all(torch.equal(stored[name], saved[name]) for name in stored)
    backend = model.config._attn_implementation
    for again in (type(model).from_pretrained(tmp_path, attn_implementation=backend), load(tmp_path)):
        assert type(again) is getattr(diffattn, "Diff" + type(load(zoo.source(family))).__name__)
        assert_same(logits(again), logits(model), EXACT)
    backbone = AutoModel.from_pretrained(tmp_path, attn_implementation=backend)
    assert_same(backbone(token_ids())[0], getattr(model, "model", model.base_model)(token_ids())[0], EXACT)


def test_a_model_from_a_config_trains_with_independent_groups(model, family, variant):
    torch.manual_seed(0)
    model = type(model)(type(model.config)(**tiny.settings(family), diff_variant=variant))
    attention = Layout(model).module(0)
    first, twin = (
        getattr(attention, attention.heads.queries).weight.flatten(),
        next(attention.twin.parameters()).flatten(),
    )
    assert abs(torch.cosine_similarity(twin, first[: len(twin)], dim=0)) < 0.1
    assert twin.std().item() == pytest.approx(first.std().item(), rel=0.1)
    assert all(blend == 1 for name, blend in model.named_buffers() if name.endswith("norm_blend"))

    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-3), []
    before = {name: p.clone() for name, p in attention.named_parameters()}
    for _ in range(3):
        losses.append(model(token_ids(), labels=token_ids()).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert not [
        name for name, p in attention.named_parameters() if torch.equal(p, before[name]) and "indexer" not in name
    ]
