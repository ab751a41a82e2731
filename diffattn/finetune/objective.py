"""Next-token loss, with an optional KL term to a teacher, without ever holding all the logits.

Logits exist for a few hundred supervised tokens at a time, and their gradient is taken at once.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from diffattn.data.packing import IGNORED
from diffattn.finetune.balancing import balancing_loss

CHUNK_LOGITS = 1 << 25  # 134 MB in fp32

LossOfLogits = Callable[[Tensor, slice], Tensor]


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, loss_of: LossOfLogits, training: bool) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        to_hidden = torch.empty_like(hidden) if training else None
        to_weight = torch.zeros_like(weight, dtype=torch.float32) if training and weight.requires_grad else None
        step = max(1, CHUNK_LOGITS // len(weight))
        for rows in (slice(start, start + step) for start in range(0, len(hidden), step)):
            logits = functional.linear(hidden[rows].to(weight.dtype), weight).float()
            with torch.set_grad_enabled(training):
                loss = loss_of(logits.requires_grad_(training), rows)
            total += loss.detach()
            if to_hidden is not None:
                gradient = torch.autograd.grad(loss, logits)[0].to(weight.dtype)
                to_hidden[rows] = gradient @ weight
                if to_weight is not None:
                    to_weight += gradient.T @ hidden[rows].to(weight.dtype)
        ctx.save_for_backward(to_hidden, to_weight)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        to_hidden, to_weight = ctx.saved_tensors
        return to_hidden * scale, None if to_weight is None else to_weight * scale, None, None


def attach_objective(model: Any, kl_weight: float = 0.0) -> None:
    """Make a causal LM return `{"loss": the sum over supervised tokens}` for a batch from `collate`.

    The work happens inside one call of the model and one of its head, because FSDP and ZeRO gather a module's
    weights only for the time of its call, and all ranks must make the same calls.
    """
    model.forward = MethodType(partial(_forward, kl_weight=kl_weight), model)
    model.lm_head.forward = MethodType(_head_forward, model.lm_head)


def _head_forward(head: Any, hidden: Tensor, loss_of: Callable[[Tensor, Tensor, slice], Tensor]) -> Tensor:
    return _ChunkedLoss.apply(hidden, head.weight, partial(loss_of, head.weight), torch.is_grad_enabled())


def _forward(
    model: Any,
    input_ids: Tensor,
    position_ids: Tensor,
    labels: Tensor,
    kl_weight: float,
    hidden_only: bool = False,
    teacher_hidden: Tensor | None = None,
    teacher_head: Tensor | None = None,  # by default the model's own, for when that is not trained
    **unused: Any,
) -> dict[str, Tensor]:
    states = model.model(input_ids=input_ids, position_ids=position_ids, use_cache=False, return_dict=True)
    supervised = labels[:, 1:] != IGNORED
    hidden, targets = states.last_hidden_state[:, :-1][supervised], labels[:, 1:][supervised]
    if hidden_only:
        return {"hidden": hidden}

    def loss_of(head: Tensor, logits: Tensor, rows: slice) -> Tensor:
        predicted = _finish(logits, model.config).log_softmax(-1)
        loss = functional.nll_loss(predicted, targets[rows], reduction="sum")
        if teacher_hidden is None:
            return loss
        head = (head if teacher_head is None else teacher_head).detach()
        wanted = _finish(functional.linear(teacher_hidden[rows].to(head.dtype), head).float(), model.config)
        return loss + kl_weight * functional.kl_div(predicted, wanted.log_softmax(-1), log_target=True, reduction="sum")

    loss = model.lm_head(hidden, loss_of)
    if model.training and (routers := getattr(states, "router_logits", None)):  # if `output_router_logits` is on
        balance = balancing_loss(routers, model.config.num_experts_per_tok, position_ids, labels != IGNORED)
        loss = loss + model.config.router_aux_loss_coef * balance
    return {"loss": loss}


def _finish(logits: Tensor, config: Any) -> Tensor:
    """What Granite and Gemma do to the output of their head."""
    if config.model_type.endswith("granite"):
        return logits / config.logits_scaling
    if "gemma" in config.model_type and (cap := config.final_logit_softcapping):
        return cap * (logits / cap).tanh()
    return logits
