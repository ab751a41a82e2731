"""An auxiliary loss that draws the best retrieval heads to the gold passage, after MuDAF (arXiv 2502.13963).

It acts on the token before each answer, and on a differential head's combined map. Any arm can take it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from diffattn.data.packing import IGNORED
from diffattn.finetune import training
from diffattn.finetune.objective import attach_objective

HEADS = 8


def retrieval_heads(gold_by_layer_and_head: list[list[float]]) -> list[tuple[int, int]]:
    shares = {(layer, head): s for layer, row in enumerate(gold_by_layer_and_head) for head, s in enumerate(row)}
    return sorted(sorted(shares, key=lambda place: -shares[place])[:HEADS])


def focus_loss(rows: Tensor, passages: Tensor, gold: Tensor) -> Tensor:
    """−log of the gold passage's share of the absolute weight on all passages: the mean of heads, the sum of answers.

    `rows` is [heads, answers, keys], `passages` numbers the keys (−1 outside any), and `gold` numbers the answers.
    """
    weights = rows.float().abs() + 1e-12
    share = (weights * (passages == gold[:, None])).sum(-1) / (weights * (passages >= 0)).sum(-1)
    return -share.log().mean(0).sum()


@contextmanager
def focusing(heads: list[tuple[int, int]], examples: list[dict[str, Any]]) -> Iterator[None]:
    """Within this, `finetune` adds the loss. It needs the eager backend, one example a pass and no checkpointing."""
    by_ids = {tuple(example["ids"]): example for example in examples}

    def attach(model: Any, kl_weight: float) -> None:
        attach_objective(model, kl_weight)
        usual, maps = model.forward, {}
        for layer in {layer for layer, _ in heads}:
            attention = model.model.layers[layer].self_attn
            attention.forward = partial(attention.forward, output_attentions=True)
            attention.register_forward_hook(lambda module, _, output: maps.update({module.layer_idx: output[1][0]}))

        def forward(input_ids: Tensor, labels: Tensor, **others: Any) -> dict[str, Tensor]:
            loss = usual(input_ids=input_ids, labels=labels, **others)["loss"]
            example, supervised = by_ids[tuple(input_ids[0].tolist())], labels[0] != IGNORED
            if "text" in example:
                return {"loss": loss}
            before_answers = supervised[1:] & ~supervised[:-1]
            rows = torch.stack([maps[layer][head, :-1][before_answers] for layer, head in heads])
            maps.clear()
            return {
                "loss": loss
                + focus_loss(rows, labels.new_tensor(example["passages"]), labels.new_tensor(example["gold"]))
            }

        model.forward = forward

    with mock.patch.object(training, "attach_objective", attach):
        yield
