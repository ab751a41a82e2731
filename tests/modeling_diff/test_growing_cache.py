"""Decoding adds to a dynamic cache in place, and that is safe for every use of the cache."""

import copy
import pickle

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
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


@pytest.mark.parametrize("change", ["reorder", "crop", "several tokens"])
def test_its_room_is_freed_when_the_cache_moves_out(zoo, change):
    model = load(zoo.perturbed())
    ids = token_ids()
    cache = DynamicCache()
    for piece in (ids[:, :7], ids[:, 7:8]):
        logits(model, piece, past_key_values=cache)
    rooms = [StorageWeakRef(held.untyped_storage()) for layer in cache.layers for held in (layer.keys, layer.values)]
    assert not any(room.expired() for room in rooms)
    if change == "reorder":
        cache.reorder_cache(torch.tensor([1, 0]))
    else:
        if change == "crop":
            cache.crop(-2)
        logits(model, ids[:, 8:10], past_key_values=cache)
    assert all(room.expired() for room in rooms)


def test_a_pickled_cache_goes_on(zoo):
    model = load(zoo.perturbed())
    ids = token_ids()
    cache = DynamicCache()
    for piece in (ids[:, :7], ids[:, 7:8]):
        logits(model, piece, past_key_values=cache)
    found = logits(model, ids[:, 8:9], past_key_values=pickle.loads(pickle.dumps(cache)))
    assert_same(found, logits(model, ids[:, :9])[:, -1:])
    assert_differs(found, logits(model, ids[:, 8:9]))
