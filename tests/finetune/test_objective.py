"""The chunked loss, against the model's own."""

import pytest
import torch

from diffattn.data.packing import IGNORED
from diffattn.families import FAMILIES
from diffattn.finetune import objective
from tests.support import tiny
from tests.support.tiny import load, token_ids
from tests.support.tolerances import GRADIENT, assert_same


@pytest.mark.parametrize("kl_weight", [0.0, 0.7])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_equal_those_from_all_logits(zoo, monkeypatch, family, kl_weight):
    monkeypatch.setattr(objective, "CHUNK_LOGITS", 4 * tiny.VOCABULARY)
    rows = []
    monkeypatch.setattr(objective, "_finish", lambda x, c, real=objective._finish: rows.append(len(x)) or real(x, c))
    plain, chunked, teacher = load(zoo.perturbed(family)), load(zoo.perturbed(family)), load(zoo.source(family))
    ids = token_ids()
    labels = ids.masked_fill(ids % 3 == 0, IGNORED)
    kept = labels[:, 1:] != IGNORED

    output = plain(ids, labels=labels)
    student, wanted = (x[:, :-1][kept].log_softmax(-1) for x in (output.logits, tiny.logits(teacher, ids)))
    expected = output.loss * kept.sum() + kl_weight * (wanted.exp() * (wanted - student)).sum()

    batch = {"input_ids": ids, "position_ids": torch.arange(14)[None], "labels": labels}
    for model in (chunked, teacher):
        objective.attach_objective(model, kl_weight)
    if kl_weight:
        batch |= {
            "teacher_hidden": teacher(**batch, hidden_only=True)["hidden"].detach(),
            "teacher_head": teacher.lm_head.weight,
        }
    found = chunked(**batch)["loss"]
    assert_same(found, expected)
    assert max(rows) == 4 < kept.sum()
    for loss in (found, expected):
        (0.3 * loss).backward()
    for (name, parameter), other in zip(chunked.named_parameters(), plain.parameters(), strict=True):
        assert_same(parameter.grad, other.grad, GRADIENT, name)
