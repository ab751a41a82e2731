"""Sums that outgrow fp16 are taken in fp32."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from diffattn.evaluation.maps.probe import Probe
from diffattn.finetuning.objective import _ChunkedLoss
from tests.support.tolerances import assert_same


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_heads_gradient_for_a_frequent_token(dtype):
    hidden, targets = torch.full((600, 8), 3.0), torch.zeros(600, dtype=torch.long)
    weight, bias = (torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in ((16, 8), (16,)))

    def loss_of(logits, rows):
        return cross_entropy(logits, targets[rows], reduction="sum")

    with torch.autocast("cpu", torch.float16):
        loss = _ChunkedLoss.apply(hidden, weight, bias, loss_of, True)
    (loss / 600).backward()
    expected = 1 / 16 - torch.eye(16)[0]
    assert_same(bias.grad.float(), expected, 1e-3)
    assert_same(weight.grad.float(), 3 * expected[:, None].expand(-1, 8), 1e-3)


def test_a_map_whose_logits_overflow_before_their_scale():
    q = k = v = torch.full((1, 1, 4, 64), 40.0, dtype=torch.float16)
    assert (q @ k.mT).isinf().all()
    probe = Probe(queries=[3])
    probe.attend(module := torch.nn.Module(), q, k, v, None)
    assert_same(probe.rows[module][0].flatten(), torch.full((4,), 0.25))
