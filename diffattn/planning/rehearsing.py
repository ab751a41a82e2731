"""A dry run, for this machine or for the GPUs of `--card`. It changes nothing in the output."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from diffattn.data.generated import generated_questions
from diffattn.data.readers import read_records
from diffattn.data.records import Record, Text
from diffattn.data.sources import Sources
from diffattn.devices.cards import Card
from diffattn.devices.hardware import Hardware, planning_for
from diffattn.evaluation.settings import SAMPLE_TEXT
from diffattn.finetuning.job import paced
from diffattn.finetuning.memory import estimate_memory
from diffattn.planning.continuing import Resolve, stored_plan
from diffattn.planning.pretrain.vocabulary import trained_tokenizer
from diffattn.planning.resolved import Resolved, Situation
from diffattn.runs.disk import system_scratch
from diffattn.runs.output import Output
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model
from diffattn.weights.unborn import bare_config
from diffattn_settings.commands import Finetune, Retrofit
from diffattn_settings.recipe import DEFAULT_PROMPT

logger = logging.getLogger(__name__)

_SAMPLE_CHARS = 2_000_000
_MOST_STAND_IN_TOKENS = 16_384


@contextmanager
def rehearsed(output: Output, resolve: Resolve, card: Card | None) -> Iterator[Resolved]:
    """Several cards each hold a whole model, or else share one as the fsdp2 preset does."""
    with system_scratch() as scratch:
        situation = Situation(output, scratch, stored_plan(output, output.path))
        hardware = card.hardware if card else None
        with planning_for(hardware):
            resolved = resolve(situation)
        if hardware and hardware.ranks > 1 and not _fits(resolved, hardware):
            hardware = replace(hardware, sharding="FSDP", stage=3)
            with planning_for(hardware):
                resolved = resolve(situation)
        with planning_for(hardware):
            resolved.announce()
            yield resolved


def _fits(resolved: Resolved, hardware: Hardware) -> bool:
    for arm in resolved.plan.trained_arms:
        model = resolved.models[arm.name][0]
        recipe, _ = paced(arm, arm.trained.trials[0], model, hardware)
        if estimate_memory(model, recipe, hardware, arm.trained.match).peak > hardware.memory:
            return False
    return True


def open_start(given: Any, options: Finetune | Retrofit) -> Checkpoint:
    """With `--card`, a config will do. If it has no tokenizer, one that is made from the data counts the tokens."""
    model = bare_config(given) if options.card else None
    if model is None:
        opened = open_model(given, options.revision, options.base, download=not options.dry_run)
        opened.require_language_model()
        return opened
    if model.tokenizer is not None:
        return model
    logger.info("%s has no tokenizer, so tokens are counted with one that is made from the data.", model.name)
    sources = Sources(options)
    samples: list[Iterator[Record]] = [iter([Text(SAMPLE_TEXT.read_text("utf-8"))]), generated_questions(100, 512, 0)]
    samples += [(record for _, record in read_records(source, "train", sources.reading)) for source in sources.training]
    size = min(model.vocabulary or _MOST_STAND_IN_TOKENS, _MOST_STAND_IN_TOKENS)
    return replace(model, given_tokenizer=trained_tokenizer(samples, _SAMPLE_CHARS, size, DEFAULT_PROMPT))
