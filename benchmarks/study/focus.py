"""An auxiliary loss that draws the best retrieval heads to the gold passage, after MuDAF (arXiv 2502.13963).

It acts on the token before each answer, and on a differential head's combined map. Any arm can take it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from peft import PeftModel
from torch import Tensor

from diffattn.core.families import Layout
from diffattn.data.packing import IGNORED
from diffattn.finetuning import trainer
from diffattn.finetuning.objective import summed_loss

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

    def loss_with_focus(model: Any, batch: dict[str, Tensor], *others: Any) -> Tensor:
        maps: dict[int, Tensor] = {}
        causal_lm = model.get_base_model() if isinstance(model, PeftModel) else model
        with ExitStack() as hooks:
            for layer in {layer for layer, _ in heads}:
                attention = Layout(causal_lm).module(layer)
                hooks.enter_context(attention.register_forward_pre_hook(_asking_for_maps, with_kwargs=True))
                hooks.enter_context(
                    attention.register_forward_hook(lambda m, _, out: maps.update({m.layer_idx: out[1][0]}))
                )
            loss = summed_loss(model, batch, *others)
        example, labels = by_ids[tuple(batch["input_ids"][0].tolist())], batch["labels"][0]
        if "text" in example:
            return loss
        before_answers = (labels[1:] != IGNORED) & (labels[:-1] == IGNORED)
        rows = torch.stack([maps[layer][head, :-1][before_answers] for layer, head in heads])
        return loss + focus_loss(rows, labels.new_tensor(example["passages"]), labels.new_tensor(example["gold"]))

    with mock.patch.object(trainer, "summed_loss", loss_with_focus):
        yield


def _asking_for_maps(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"output_attentions": True}
