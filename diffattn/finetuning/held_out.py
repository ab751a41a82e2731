"""The held-out loss of a model as it is saved.

The model in training is not that one: its adapter is not merged, and its weights may be in 4 bits or not yet rounded.
"""

import logging
import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from diffattn.data.encoding import Example
from diffattn.devices.ranks import Ranks
from diffattn.errors import DivergedError, OutOfMemory
from diffattn.finetuning.job import Job, Score
from diffattn.runs.disk import replace_object
from diffattn.runs.store import Run
from diffattn.weights.inference import (
    fits_one_device,
    load_for_scoring,
    on_own_device,
    precision_of,
    scoring_dtype,
    token_losses,
)
from diffattn.weights.loading import free_memory, is_out_of_memory
from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.model import Checkpoint, with_dtype
from diffattn.weights.opening import open_model
from diffattn.weights.tensors import dtype_name

logger = logging.getLogger(__name__)


def held_out_losses(job: Job, folder: Path, run: Run) -> dict[str, Any]:
    """Measure the loss before and after, for the record. A model that overflows in its own dtype is given fp32."""
    examples = list(job.held_out.examples())
    if not examples:
        return {}
    loss = partial(shared_loss, run.ranks, job.score or partial(_score, run), examples)
    saved = open_model(folder)
    try:
        after = loss(saved, scoring_dtype([saved]))
        if not math.isfinite(after) and saved.dtype.itemsize < 4:
            logger.info("The tuned model overflows in %s, so its config asks for float32.", dtype_name(saved.dtype))
            config = with_dtype(saved.raw_config, torch.float32)
            run.ranks.first(lambda: replace_object(folder / CONFIG_FILE, config, run.scratch))
            saved = open_model(folder)
            after = loss(saved, torch.float32)
        dtype = scoring_dtype([saved])
        before = loss(job.start, dtype)
    except OutOfMemory:
        logger.warning("There was not enough memory to score the saved model, so it has no held-out loss.")
        return {}
    if not math.isfinite(after):
        raise DivergedError("The tuned model's held-out loss is not finite. Start again with a lower --lr.")
    if not math.isfinite(before):
        logger.warning("The starting model overflows in %s, so the held-out losses are left out.", dtype_name(dtype))
        return {}
    return {"loss_before": before, "loss_after": after, "loss_precision": precision_of(saved, dtype)}


def shared_loss(ranks: Ranks, score: Score, examples: list[Example], model: Checkpoint, dtype: torch.dtype) -> float:
    """Each rank scores a share of the examples. The first scores all if the model does not fit one device."""
    workers = ranks.count if fits_one_device(model, dtype) else 1
    own = examples[ranks.index :: workers] if ranks.index < workers else []

    def work() -> tuple[float, int]:
        try:
            return (score(model, dtype, own) if own else 0), sum(sum(example.supervised) for example in own)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemory(f"Out of memory while scoring {model.name} on the held-out data.") from None

    losses, tokens = zip(*ranks.each(work), strict=True)
    free_memory()
    return sum(loss * (count / sum(tokens)) for loss, count in zip(losses, tokens, strict=True))


def _score(run: Run, model: Checkpoint, dtype: torch.dtype, examples: list[Example]) -> float:
    placement = on_own_device(run.ranks.count) if run.ranks.count > 1 else {}
    return mean_loss(load_for_scoring(model, dtype, scratch=run.scratch, **placement), examples)


@torch.no_grad()
def mean_loss(model: Any, examples: Iterable[Example]) -> float:
    """Over the supervised tokens."""
    total = 0.0
    tokens = 0
    for example in tqdm(examples, desc="Scoring", disable=None, leave=False):
        ids = torch.tensor(example.ids, device=model.device)
        first = example.supervised.index(True)
        logits = model(ids[None], use_cache=False, logits_to_keep=len(ids) - first + 1).logits[0, :-1]
        targets = ids[first:].to(logits.device)
        supervised = example.supervised[first:]
        total += token_losses(logits, targets)[supervised].sum().item()
        tokens += sum(supervised)
    return total / tokens
