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


@pytest.mark.parametrize("variant", ["split", "shared"])
def test_gradient_checkpointing_draws_the_same_masks_again(zoo, variant):
    gradients = []
    for checkpointing in (False, True):
        model = in_training(zoo.perturbed("llama", variant), "sdpa")
        if checkpointing:
            model.gradient_checkpointing_enable()
        model(token_ids(), labels=token_ids(), use_cache=False).loss.backward()
        gradients.append(model.model.layers[0].self_attn.twin.q_proj.weight.grad)
    assert_same(*gradients, GRADIENT)
