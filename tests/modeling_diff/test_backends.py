"""The fused backends, against the eager one."""

import pytest
import torch
from transformers import DynamicCache
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from diffattn.modeling_diff.diff_mix import VARIANTS
from tests.support import tiny
from tests.support.cases import each_kind_of_keys
from tests.support.flash import FlashStandIn
from tests.support.reference import naive
from tests.support.shapes import Shapes
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import FP16, assert_differs, assert_same

REAL_KERNELS = {"flash_attention_2": is_flash_attn_2_available, "flash_attention_3": is_flash_attn_3_available}


def padded():
    mask = torch.ones(2, 14, dtype=torch.long)
    mask[0, :6] = 0
    return {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


def exercise(model):
    """Logits from a plain batch, a padded batch with cached decoding, and two packed documents."""
    ids, cache = token_ids().to(model.device), DynamicCache(config=model.config)
    mask, positions = (tensor.to(model.device) for tensor in padded().values())
    steps = [
        logits(model, ids[:, a:b], attention_mask=mask[:, :b], position_ids=positions[:, a:b], past_key_values=cache)
        for a, b in ((0, 11), (11, 12), (12, 14))
    ]
    packed = torch.cat([torch.arange(6), torch.arange(8)])[None].to(model.device)
    return [
        logits(model, ids),
        torch.cat(steps, 1)[:, 6:],
        logits(model, ids[:1], position_ids=packed, use_cache=False),
    ]


def check_flash(model, folder, source):
    for found, expected in zip(exercise(model), exercise(load(folder, "eager")), strict=True):
        # Rounding can send a token to another expert, so a few may be far off.
        assert ((found.cpu() - expected).abs().amax(-1) / expected.abs().max()).quantile(0.8) < FP16
    assert_differs(logits(model), logits(load(source)), 5 * FP16)


@each_kind_of_keys
def test_flash_wrapper_over_a_stand_in(zoo, monkeypatch, family, variant):
    kernel = FlashStandIn().install(monkeypatch)
    model = load(zoo.perturbed(family, variant), "eager", torch.float16, experts_implementation="eager")
    model.config._attn_implementation = "flash_attention_2"  # past the check that flash-attn is installed
    check_flash(model, zoo.perturbed(family, variant), zoo.source(family))
    assert set(kernel.calls) == {"batched", "varlen"}


@pytest.mark.parametrize("name", ["flash_attention_3", "kernels-community/flash-attn2"])
def test_other_flash_names_reach_the_same_wrapper(zoo, monkeypatch, name):
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):  # as loading a Hub kernel does
        monkeypatch.setitem(table._global_mapping, name, table["flash_attention_2"])
    kernel = FlashStandIn().install(monkeypatch)
    model = load(zoo.perturbed(), "eager", torch.float16)
    model.config._attn_implementation = name
    check_flash(model, zoo.perturbed(), zoo.source("llama"))
    assert kernel.calls


def test_the_stand_in_refuses_what_the_kernel_would():
    q, kernel = torch.zeros(1, 4, 6, 16, dtype=torch.float16), FlashStandIn()
    wide = torch.zeros(1, 4, 3, 32, dtype=torch.float16)
    for k, v in ((q.float(), q), (wide, q[:, :, :3]), (q[:, :, :4], q[:, :, :4]), (wide[..., ::2], q[:, :, :3])):
        with pytest.raises(AssertionError):
            kernel.batched(q, k, v)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", REAL_KERNELS)
@pytest.mark.parametrize(("family", "variant"), tiny.ALL)
def test_flash_with_the_real_kernel(zoo, family, variant, backend):
    if not REAL_KERNELS[backend]():
        pytest.skip(f"{backend} is not installed")
    model = load(zoo.perturbed(family, variant), backend, torch.float16, experts_implementation="eager").cuda()
    check_flash(model, zoo.perturbed(family, variant), zoo.source(family))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@each_kind_of_keys
def test_flex_attention(zoo, monkeypatch, family, variant):
    """Through PyTorch's unfused FlexAttention, as compiling the kernel takes many seconds for each model."""
    monkeypatch.setattr(torch.nn.attention.flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    folder = zoo.perturbed(family, variant)
    with torch.compiler.set_stance("force_eager"):
        found = logits(load(folder, "flex_attention"), **padded())
    assert_same(found[:, 6:], logits(load(folder, "eager"), **padded())[:, 6:])
    assert_differs(found[:, 6:], logits(load(zoo.source(family)), **padded())[:, 6:])


@pytest.mark.sweep
def test_flex_attention_compiled(zoo):
    folder = zoo.perturbed("llama", "split")
    assert_same(logits(load(folder, "flex_attention")), logits(load(folder, "eager")))


@pytest.mark.parametrize("variant", VARIANTS)
def test_sdpa_builds_no_map_forward_or_backward(zoo, variant):
    def builds_a_map(backend):
        model, ids = load(zoo.perturbed("llama", variant), backend), token_ids(1, 101)
        with Shapes() as shapes:
            model(ids, labels=ids).loss.backward()
        return any(shape[-2:] == (101, 101) for shape in shapes.seen)

    assert not builds_a_map("sdpa")
    assert builds_a_map("eager")


@pytest.mark.parametrize("variant", ["split", "shared", "grouped"])
def test_a_mask_for_each_head_applies_to_its_twin_too(zoo, variant):
    mask = (torch.rand(2, 9, 14, 14, generator=torch.Generator().manual_seed(0)) < 0.5).tril() | torch.eye(14).bool()
    found = logits(load(zoo.converted("llama", variant)), attention_mask=mask)
    assert_same(found, logits(load(zoo.source("llama")), attention_mask=mask))
    assert_differs(found, logits(load(zoo.source("llama"))))


@pytest.mark.parametrize("kind", ["no mask", "is_causal in the config", "padding", "a mask for each head"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_decoding_matches_the_naive_reference_and_repeats_no_cache(zoo, variant, kind):
    model, ids, cache = load(zoo.perturbed("llama", variant)), token_ids(2, 37), DynamicCache()
    mask = {"padding": torch.ones(2, 1, 1, 37), "a mask for each head": torch.ones(2, 9, 1, 37)}.get(kind)
    if kind == "is_causal in the config":
        model.config.is_causal = True
    logits(model, ids[:, :-1], past_key_values=cache)
    with Shapes() as shapes:
        found = logits(model, ids[:, -1:], past_key_values=cache, attention_mask=None if mask is None else mask.bool())
    assert_same(found, logits(naive(model), ids)[:, -1:])
    assert_differs(found, logits(load(zoo.source("llama")), ids)[:, -1:])
    if kind != "a mask for each head":
        assert {shape[1] for shape in shapes.seen if len(shape) == 4 and shape[2] == 37} == {3}
