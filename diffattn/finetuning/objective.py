"""Next-token loss, with an optional KL term to a teacher, without ever holding all the logits.

Logits exist for a few hundred supervised tokens at a time, and their gradient is taken at once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from diffattn.data.packing import IGNORED
from diffattn.finetuning.balancing import balancing_loss
from diffattn.finetuning.token_rows import ROWS_MODULE
from diffattn.weights.logits import finish_logits

CHUNK_LOGITS = 1 << 25  # 134 MB in fp32
# The gradient is taken before the loss scale is known. This factor keeps its small entries above fp16's underflow.
_LIFT = 256

LossOfLogits = Callable[[Tensor, slice], Tensor]


@dataclass(frozen=True)
class Teacher:
    hidden: Tensor  # from `final_states`
    head: Any = None  # its head, if that is not the trained model's own


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, loss_of: LossOfLogits, training: bool) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        to_hidden = torch.empty_like(hidden) if training else None
        to_weight = torch.zeros_like(weight, dtype=torch.float32) if training and weight.requires_grad else None
        to_bias = torch.zeros_like(bias, dtype=torch.float32) if to_weight is not None and bias is not None else None
        step = max(1, CHUNK_LOGITS // len(weight))
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = functional.linear(hidden[rows].to(weight.dtype), weight, bias)
            may_overflow = logits.dtype == torch.float16  # in a sum over the rows, which the lift has made large
            logits = logits.float()
            with torch.set_grad_enabled(training):
                loss = loss_of(logits.requires_grad_(training), rows)
            total += loss.detach()
            if to_hidden is not None:
                gradient = torch.autograd.grad(loss, logits, torch.full_like(loss, _LIFT))[0].to(weight.dtype)
                to_hidden[rows] = gradient @ weight
                if to_weight is not None:
                    wide = torch.float32 if may_overflow else weight.dtype
                    with torch.autocast(hidden.device.type, enabled=False) if may_overflow else nullcontext():
                        to_weight += gradient.T.to(wide) @ hidden[rows].to(wide)
                if to_bias is not None:
                    to_bias += gradient.sum(0, dtype=torch.float32)
        ctx.save_for_backward(to_hidden, to_weight, to_bias)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if gradient is None else gradient * (scale / _LIFT) for gradient in ctx.saved_tensors]
        return *gradients, None, None


def summed_loss(
    model: Any, batch: dict[str, Tensor], call: Any = None, teacher: Teacher | None = None, kl_weight: float = 0.0
) -> Tensor:
    """The loss of a batch from `collate`, summed over its supervised tokens.

    `model` is a causal model, or PEFT's wrapper of one. `call` is the same model as DDP or DeepSpeed wraps it. Its own
    `forward` runs, and hooks divert the head for the time of this call. FSDP and ZeRO gather a module's weights only
    within its call, and follow its output on the way back. So the loss is computed within the head's call, and passes
    out as the output of the head and then of the model.
    """
    head = model.get_output_embeddings()
    config = model.config.get_text_config()
    targets = batch["labels"][:, 1:][_supervised(batch)]
    finish = partial(finish_logits, model.config)
    outputs: list[Tensor] = []

    def loss_of(logits: Tensor, rows: slice) -> Tensor:
        predicted = finish(logits).log_softmax(-1)
        loss = functional.nll_loss(predicted, targets[rows], reduction="sum")
        if teacher is None:
            return loss
        with torch.no_grad():
            theirs = teacher.head or head
            wanted = functional.linear(teacher.hidden[rows].to(theirs.weight.dtype), theirs.weight, theirs.bias)
            wanted = finish(wanted.float()).log_softmax(-1)
        return loss + kl_weight * functional.kl_div(predicted, wanted, log_target=True, reduction="sum")

    def in_place_of_logits(module: Any, args: Any, logits: Tensor) -> Tensor:
        rows = getattr(model, ROWS_MODULE, None)
        weight = head.weight if rows is None else rows.in_head(head.weight)
        return _ChunkedLoss.apply(hidden[0], weight, head.bias, loss_of, torch.is_grad_enabled())

    def in_place_of_output(module: Any, args: Any, output: Any) -> dict[str, Tensor]:
        routers = output.get("router_logits")  # if `output_router_logits` is on
        if not (model.training and routers and getattr(config, "router_aux_loss_coef", 0)):
            return {"loss": outputs[0]}
        balance = balancing_loss(routers, config.num_experts_per_tok, batch["position_ids"], batch["labels"] != IGNORED)
        return {"loss": outputs[0] + config.router_aux_loss_coef * balance}

    with (
        _input_of_head(model, batch) as hidden,
        head.register_forward_hook(in_place_of_logits, prepend=True),  # before the hooks that release the weights
        head.register_forward_hook(lambda module, args, loss: outputs.append(loss)),  # after those that mark the output
        model.register_forward_hook(in_place_of_output, prepend=True),
    ):
        return _run(call or model, batch)["loss"]


def final_states(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """The head's input at each position that predicts a supervised token."""
    with _input_of_head(model, batch) as hidden:
        _run(model, batch)
    return hidden[0]


@contextmanager
def _input_of_head(model: Any, batch: dict[str, Tensor]) -> Iterator[list[Tensor]]:
    """Keep what `final_states` returns in a list, and hand the head no tokens, so that it makes no logits."""
    kept: list[Tensor] = []

    def take(head: Any, args: tuple[Tensor]) -> Tensor:
        kept.append(args[0][:, :-1][_supervised(batch)])
        return args[0][:, :0]

    with model.get_output_embeddings().register_forward_pre_hook(take):
        yield kept


def _supervised(batch: dict[str, Tensor]) -> Tensor:
    return batch["labels"][:, 1:] != IGNORED


def _run(model: Any, batch: dict[str, Tensor]) -> Any:
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    return model(**inputs, use_cache=False, return_dict=True)
