"""Attention dropout takes the same entries from both maps."""

import pytest
import torch

from diffattn.modeling_diff.diff_mix import VARIANTS
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import GRADIENT, assert_differs, assert_same


def in_training(folder, backend, seed=0, dropout=0.3):
    model = load(folder, backend, attention_dropout=dropout).train()
    torch.manual_seed(seed)
    return model


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_fresh_conversion_has_exactly_the_noise_of_its_source(zoo, variant, backend):
    found = logits(in_training(zoo.converted("llama", variant), backend))
    assert_same(found, logits(in_training(zoo.source("llama"), backend)))
    assert_differs(found, logits(in_training(zoo.source("llama"), backend, seed=1)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_second_map_is_still_its_own(zoo, variant):
    found = logits(in_training(zoo.perturbed("mistral", variant), "sdpa", dropout=1e-12))
    assert_same(found, logits(load(zoo.perturbed("mistral", variant))))
    assert_differs(found, logits(load(zoo.source("mistral"))))


@pytest.mark.parametrize("variant", VARIANTS)
def test_maps_that_have_moved_apart_lose_the_same_entries(zoo, variant):
    """The signed map is zero where both are. With a mask each, that would be 9% of it, and without dropout none."""

    def share_of_zeros(dropout):
        model = in_training(zoo.perturbed("llama", variant), "eager", dropout=dropout)
        maps = torch.stack(model(token_ids(), output_attentions=True).attentions)
        return (maps[..., torch.ones(14, 14).tril().bool()] == 0).float().mean().item()

    assert share_of_zeros(0.3) == pytest.approx(0.3, abs=0.03)
    assert share_of_zeros(0.0) < 0.01


@pytest.mark.parametrize("variant", ["split", "shared"])
def test_gradient_checkpointing_draws_the_same_masks_again(zoo, variant):
    gradients = []
    for checkpointing, seed in ((False, 0), (True, 0), (True, 1)):
        model = in_training(zoo.perturbed("llama", variant), "sdpa", seed)
        if checkpointing:
            model.gradient_checkpointing_enable()
        model(token_ids(), labels=token_ids(), use_cache=False).loss.backward()
        gradients.append(model.model.layers[0].self_attn.twin.q_proj.weight.grad)
    assert_same(gradients[1], gradients[0], GRADIENT)
    assert_differs(gradients[2], gradients[0])
