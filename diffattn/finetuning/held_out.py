"""The held-out loss of a model as it is saved.

The model in training is not that one: its adapter is not merged, and its weights may be in 4 bits or not yet rounded.
"""

import logging
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch

from diffattn.data.encoding import Example
from diffattn.devices.ranks import Ranks
from diffattn.errors import DivergedError, OutOfMemory
from diffattn.finetuning.job import Job
from diffattn.inference.sharing import on_ranks_that_fit
from diffattn.inference.subject import Subject
from diffattn.runs.disk import replace_object
from diffattn.runs.store import Run
from diffattn.weights.as_trained import as_trained
from diffattn.weights.inference import (
    fits_one_device,
    precision_of,
    scores_in_4_bits,
    scoring_dtype,
)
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
    four_bit = scores_in_4_bits(job.start, job.recipe) if job.score is None else job.scores_in_4_bits
    loss = partial(job.score or partial(_score, run, four_bit), examples=examples)
    saved = as_trained(open_model(folder), job.start)
    try:
        after = loss(saved, scoring_dtype([saved]))
        if not math.isfinite(after) and saved.dtype.itemsize < 4:
            logger.info("The tuned model overflows in %s, so its config asks for float32.", dtype_name(saved.dtype))
            config = with_dtype(saved.raw_config, torch.float32)
            run.ranks.first(lambda: replace_object(folder / CONFIG_FILE, config, run.scratch))
            saved = as_trained(open_model(folder), job.start)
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
    return {"loss_before": before, "loss_after": after, "loss_precision": precision_of(saved, dtype, four_bit)}


def _score(run: Run, four_bit: bool, model: Checkpoint, dtype: torch.dtype, examples: list[Example]) -> float:
    def loss(ranks: Ranks) -> float:
        with Subject.opened(model, dtype, four_bit, None, ranks, run.scratch) as subject:
            return subject.mean_loss(examples)

    return on_ranks_that_fit(run.ranks, fits_one_device(model, dtype, four_bit), loss)
