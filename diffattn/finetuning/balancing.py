"""The load-balancing loss of a model with experts (Switch Transformer, arXiv 2101.03961, equations 4 to 6)."""

from collections.abc import Sequence

import torch
from torch import Tensor


def balancing_loss(router_logits: Sequence[Tensor], top_k: int, position_ids: Tensor, supervised: Tensor) -> Tensor:
    """The sum over examples of Transformers' loss for that example alone, times its number of supervised tokens.

    Taken over a whole batch, it would depend on the micro-batch size and the number of GPUs, and would count padding.
    `router_logits` holds [batch · tokens, experts] for each layer, and the other two are [batch, tokens].
    """
    shares = torch.zeros_like(router_logits[0], dtype=torch.float32)
    choices = torch.zeros_like(shares)
    for logits in router_logits:
        probabilities = logits.float().softmax(-1)
        shares = shares + probabilities
        choices = choices + torch.zeros_like(shares).scatter(1, probabilities.topk(top_k).indices, 1.0)

    example = (position_ids.expand_as(supervised).flatten() == 0).cumsum(0) - 1
    members = torch.nn.functional.one_hot(example).T.float()  # [examples, batch · tokens]
    with torch.autocast(members.device.type, enabled=False):
        means = members / members.sum(1, keepdim=True) / len(router_logits)
        losses = shares.shape[1] * ((means @ choices) * (means @ shares)).sum(1)
        return losses @ (members @ supervised.flatten().float())
