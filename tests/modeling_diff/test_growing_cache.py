"""Decoding adds to a dynamic cache in place, and that is safe for every use of the cache."""

import copy

import pytest
import torch
from transformers import DynamicCache

from diffattn.modeling_diff import diff_cache
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import assert_differs, assert_same


@pytest.mark.parametrize("variant", ["split", "shared"])
def test_it_is_copied_only_when_its_room_runs_out(zoo, monkeypatch, variant):
    monkeypatch.setattr(diff_cache, "_SPARE_TOKENS", 4)
    model, ids, cache, kept = load(zoo.perturbed("llama", variant)), token_ids(), DynamicCache(), []
    found = [logits(model, ids[:, :4], past_key_values=cache)]
    for token in ids[:, 4:].split(1, dim=1):
        found.append(logits(model, token, past_key_values=cache))
        kept.append(cache.layers[0].keys)
    assert_same(torch.cat(found, 1), logits(model, ids))
    assert len({keys.data_ptr() for keys in kept}) == 3


@pytest.mark.parametrize("deep", [False, True])
def test_copies_and_crops_do_not_write_over_each_other(zoo, deep):
    model, ids, others, cache = load(zoo.perturbed()), token_ids(), token_ids(seed=5), DynamicCache()
    for piece in (ids[:, :7], ids[:, 7:8]):
        with torch.inference_mode(not deep):
            logits(model, piece, past_key_values=cache)
    branch = copy.deepcopy(cache) if deep else copy.copy(cache)
    branch.layers = list(map(copy.copy, branch.layers))
    logits(model, ids[:, 8:9], past_key_values=cache)
    logits(model, others[:, 8:9], past_key_values=branch)
    branch.crop(-3)
    logits(model, others[:, 6:7], past_key_values=branch)
    expected = logits(model, ids[:, :10])[:, -1:]
    assert_same(logits(model, ids[:, 9:10], past_key_values=cache), expected)
    assert_differs(logits(model, ids[:, 9:10], past_key_values=branch), expected)
