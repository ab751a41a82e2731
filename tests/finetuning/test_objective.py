"""The chunked loss, against the model's own."""

import pytest
import torch

from diffattn.data.packing import IGNORED
from diffattn.finetuning import objective
from tests.support.tiny import load, token_ids
from tests.support.tolerances import GRADIENT, assert_differs, assert_same


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_are_balanced_as_transformers_does_it_for_each_example(zoo, family, checkpointing):
    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    plain, ours = (load(zoo.perturbed(family), **options).train() for _ in range(2))
    if checkpointing:
        ours.gradient_checkpointing_enable()
    examples = [token_ids(1, length, seed=length) for length in (9, 5, 4)]
    outputs = [(plain(ids, labels=ids), ids.numel() - 1) for ids in examples]
    expected = sum(output.loss * count for output, count in outputs)

    ids = torch.cat([*examples, torch.zeros(1, 10, dtype=torch.long)], dim=1).view(2, 14)  # packed, and padded
    positions = torch.cat([torch.arange(length) for length in (9, 5, 4, 10)]).view(2, 14)
    batch = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions * ids == 0, IGNORED)}
    found = objective.summed_loss(ours, batch)
    assert_same(found, expected)
    for loss in (found, expected):
        loss.backward()
    for (name, parameter), other in zip(ours.named_parameters(), plain.parameters(), strict=True):
        assert_same(parameter.grad, other.grad, GRADIENT, name)
    held_out = objective.summed_loss(ours.eval(), batch)
    assert_same(held_out, expected - sum(0.5 * output.aux_loss * count for output, count in outputs))
    assert_differs(held_out, found)
