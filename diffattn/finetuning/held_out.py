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

from diffattn.data.encoding import Example
from diffattn.errors import DivergedError
from diffattn.finetuning.job import Job
from diffattn.weights.inference import load_for_scoring, on_own_device, precision_of, scoring_dtype, token_losses
from diffattn.weights.json_files import write_object
from diffattn.weights.loading import free_memory, is_out_of_memory
from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.model import Checkpoint, with_dtype
from diffattn.weights.opening import open_model
from diffattn.weights.tensors import dtype_name

logger = logging.getLogger(__name__)


def held_out_losses(job: Job, folder: Path, scratch: Path) -> dict[str, Any]:
    """Measure the loss before and after, for the record. A model that overflows in its own dtype is given fp32."""
    if not job.inputs.held_out:
        return {}
    saved = open_model(folder)
    try:
        after = _loss(job, saved, scoring_dtype([saved]), scratch)
        if not math.isfinite(after) and saved.dtype.itemsize < 4:
            logger.info("The tuned model overflows in %s, so its config asks for float32.", dtype_name(saved.dtype))
            write_object(folder / CONFIG_FILE, with_dtype(saved.raw_config, torch.float32))
            saved = open_model(folder)
            after = _loss(job, saved, torch.float32, scratch)
        dtype = scoring_dtype([saved])
        before = _loss(job, job.start, dtype, scratch)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        logger.warning("There was not enough memory to score the saved model, so it has no held-out loss.")
        return {}
    if not math.isfinite(after):
        raise DivergedError("The tuned model's held-out loss is not finite. Start again with a lower --lr.")
    if not math.isfinite(before):
        logger.warning("The starting model overflows in %s, so the held-out losses are left out.", dtype_name(dtype))
        return {}
    return {"loss_before": before, "loss_after": after, "loss_precision": precision_of(saved, dtype)}


def _loss(job: Job, model: Checkpoint, dtype: torch.dtype, scratch: Path) -> float:
    if job.score:
        return job.score(model, dtype)
    placement = on_own_device() if job.hardware.ranks > 1 else {}  # the other ranks are waiting
    loaded = load_for_scoring(model, dtype, scratch=scratch, **placement)
    loss = mean_loss(loaded, job.inputs.held_out_examples(), job.inputs.scored)
    del loaded
    free_memory()
    return loss


@torch.no_grad()
def mean_loss(model: Any, examples: Iterable[Example], count: int | None = None) -> float:
    """Over the supervised tokens."""
    total = 0.0
    tokens = 0
    for example in tqdm(examples, desc="Scoring", total=count, disable=None, leave=False):
        ids = torch.tensor(example.ids, device=model.device)
        first = example.supervised.index(True)
        logits = model(ids[None], use_cache=False, logits_to_keep=len(ids) - first + 1).logits[0, :-1]
        targets = ids[first:].to(logits.device)
        supervised = example.supervised[first:]
        total += token_losses(logits, targets)[supervised].sum().item()
        tokens += sum(supervised)
    return total / tokens
