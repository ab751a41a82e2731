"""`packed_sdpa` gives what a dense mask gives, without ever making one."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from diffattn.data.packing import collate
from diffattn.devices.hardware import Hardware
from diffattn.devices.packed_attention import PACKED
from diffattn.weights.opening import open_model
from diffattn.weights.recipe import Recipe
from tests.support.cases import every_family, usual_variant
from tests.support.runs import whole_recipe
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import GRADIENT, assert_differs, assert_same


def packed(*rows):
    return {"position_ids": torch.stack([torch.cat([*map(torch.arange, row)]) for row in rows]), "use_cache": False}


@every_family
def test_the_default_backend_gives_the_logits_and_gradients_of_eager(zoo, family):
    folder = zoo.perturbed(family, usual_variant(family))
    start, ids = open_model(folder), token_ids(2, 23)
    backend = whole_recipe(Recipe(), start, Hardware("cpu", "CPU", 0, False), generated=True).attn_implementation
    assert (backend == PACKED) == (family not in ("gemma2", "vaultgemma", "gpt_oss"))
    rows = packed((1, 13, 4, 3, 2), (11, 12)) if start.layout.family.packs else packed((23,), (23,))
    model, reference = load(folder, backend), load(folder, "eager")
    found, expected = (each(ids, labels=ids, **rows) for each in (model, reference))
    assert_same(found.logits, expected.logits, GRADIENT)
    assert_same(logits(model, ids, logits_to_keep=3, **rows), expected.logits[:, -3:], GRADIENT)
    (found.loss + expected.loss).backward()
    for (name, parameter), other in zip(model.named_parameters(), reference.parameters(), strict=True):
        if ".twin.q" in name:
            assert_same(parameter.grad, other.grad, GRADIENT, name)
    if start.layout.family.packs:
        assert_differs(found.logits, logits(reference, ids))


@pytest.mark.parametrize("seed", range(8))
def test_any_borders_and_any_window(zoo, seed):
    rng = np.random.default_rng(seed)
    rows = packed(
        *(np.diff([0, *sorted(rng.choice(np.arange(1, 60), seed, replace=False)), 60]).tolist() for _ in "ab")
    )
    folder, window = zoo.perturbed("mistral", "shared"), {"sliding_window": int(rng.integers(2, 40))}
    found, expected = (logits(load(folder, name, **window), token_ids(2, 60), **rows) for name in (PACKED, "eager"))
    assert_same(found, expected)


def test_padding_and_a_cache_get_the_usual_mask(zoo):
    options = {"attention_mask": (torch.arange(14) >= torch.tensor([[0], [5]])).long(), "max_new_tokens": 5}
    for some in (options, {"max_new_tokens": 5}):
        found, expected = (
            load(zoo.perturbed("qwen3"), name).generate(token_ids(), **some) for name in (PACKED, "eager")
        )
        assert torch.equal(found, expected)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.slow
def test_no_tensor_grows_with_the_square_of_the_row(zoo, family):
    def largest(backend):
        with Largest() as seen:
            load(zoo.perturbed(family), backend).model(token_ids(1, 800), **packed((500, 200, 100)))[0].sum().backward()
        return seen.size

    assert largest(PACKED) < 800 * 400 and largest("sdpa") >= 800 * 800


def test_flash_attention_is_told_the_borders():
    start = 1 << 29
    batch = collate([np.array([start, 5, 6, start, 7]), np.array([start, 8])], flatten=True)
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 5, 7] and batch["cu_seq_lens_k"].dtype == torch.int32
    assert batch["max_length_q"] == batch["max_length_k"] == 3
