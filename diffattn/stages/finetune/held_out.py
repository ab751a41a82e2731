"""The held-out loss of a model as it is saved.

The model in training is not that one: its adapter is not merged, and its weights may be in 4 bits or not yet rounded.
"""

import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from diffattn.checkpoint.inference import load_for_scoring, on_own_device, precision_of, scoring_dtype, token_losses
from diffattn.checkpoint.loading import free_memory, is_out_of_memory
from diffattn.checkpoint.model import Checkpoint
from diffattn.data.encoding import Example
from diffattn.stages.finetune.job import Job

logger = logging.getLogger(__name__)


def held_out_losses(job: Job, saved: Checkpoint, scratch: Path) -> dict[str, Any]:
    """Measure the loss before and after, for the record. If that fails, the model is saved without the figures."""
    if not job.inputs.held_out:
        return {}
    dtype = scoring_dtype([saved])
    precision = precision_of(saved, dtype)
    losses, placement = [], on_own_device() if job.hardware.ranks > 1 else {}  # the other ranks are waiting
    try:
        for model in (job.start, saved):
            loaded = load_for_scoring(model, dtype, scratch=scratch, **placement)
            losses.append(loss_and_accuracy(loaded, job.inputs.held_out_examples(), job.inputs.scored)[0])
            del loaded
            free_memory()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        logger.warning("There was not enough memory to score the saved model, so it has no held-out loss.")
        return {}
    if not all(map(math.isfinite, losses)):
        logger.warning("The held-out loss is not finite in %s. Load this model in a wider dtype.", precision)
        return {}
    return {"loss_before": losses[0], "loss_after": losses[1], "loss_precision": precision}


@torch.no_grad()
def loss_and_accuracy(model: Any, examples: Iterable[Example], count: int | None = None) -> tuple[float, float]:
    """Means over the supervised tokens. The accuracy is how often the top token is the right one."""
    total, right, tokens = 0.0, 0, 0
    for example in tqdm(examples, desc="Scoring", total=count, disable=None, leave=False):
        ids, first = torch.tensor(example.ids, device=model.device), example.supervised.index(True)
        logits = model(ids[None], use_cache=False, logits_to_keep=len(ids) - first + 1).logits[0, :-1]
        targets, supervised = ids[first:].to(logits.device), example.supervised[first:]
        total += token_losses(logits, targets)[supervised].sum().item()
        right += (logits.argmax(-1) == targets)[supervised].sum().item()
        tokens += sum(supervised)
    return total / tokens, right / tokens
