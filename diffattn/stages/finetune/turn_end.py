"""A tuned model must end its turn. So the template's end token must be trained, and must stop generation."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from transformers import GenerationConfig

from diffattn.checkpoint.json_files import read_object, write_object
from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.tensors import LazyTensor
from diffattn.hardware import Hardware
from diffattn.stages.finetune.recipe import Recipe

logger = logging.getLogger(__name__)

_USUAL_ROWS, _MOST_ADDED = 1000, 64
_ALL_BUT_ZERO, _ALL_BUT_EQUAL = 0.01, 0.999


def with_token_rows(recipe: Recipe, model: Checkpoint, end: int | None, hardware: Hardware) -> Recipe:
    """Have LoRA train the rows of the token `end` if they are untrained, or warn that this run cannot."""
    if recipe.token_rows is not None:
        return recipe
    if end is None or recipe.trains == "full" or not _is_untrained(model, end):
        return replace(recipe, token_rows=[])
    name = model.tokenizer.convert_ids_to_tokens(end) if model.tokenizer else end
    if recipe.trains == "lora" and not hardware.sharding:
        logger.info("The token %s, which ends a turn, is untrained in this model. So its rows are trained too.", name)
        return replace(recipe, token_rows=[end])
    logger.warning(
        "The token %s, which ends a turn, is untrained in this model, so the tuned model may never stop. "
        "The full recipe trains it, and so does lora without sharding.",
        name,
    )
    return replace(recipe, token_rows=[])


def _is_untrained(model: Checkpoint, token: int) -> bool:
    """A base model's reserved tokens have rows near zero, or rows that are all alike."""
    layout = model.layout
    tensors = layout.with_tied_head(model.tensors)
    added = sorted(
        model.tokenizer.added_tokens_decoder if model.tokenizer else (), key=lambda other: abs(other - token)
    )

    def is_blank(matrix: LazyTensor) -> bool:
        others = [other for other in added[:_MOST_ADDED] if other != token and other < matrix.shape[0]]
        first, last = min([token, *others]), max([token, *others])
        near = matrix.rows(first, last + 1).load()
        row, alike = near[token - first].float(), near[[other - first for other in others]].float()
        usual = matrix.rows(0, min(_USUAL_ROWS, matrix.shape[0])).load().float().norm(dim=1).median()
        return bool(
            row.norm() < _ALL_BUT_ZERO * usual or (torch.cosine_similarity(alike, row[None]) > _ALL_BUT_EQUAL).any()
        )

    return any(is_blank(tensors[name]) for name in ([layout.head] if layout.tied else [layout.head, layout.embedding]))


def add_stop_token(folder: Path, model: Checkpoint, end: int | None) -> None:
    """Edit the generation config of the model in `folder`, which was tuned from `model`."""
    path = folder / "generation_config.json"
    settings = read_object(path) if path.exists() else GenerationConfig.from_model_config(model.config).to_diff_dict()
    given = settings.get("eos_token_id")
    stops = given if isinstance(given, list) else [] if given is None else [given]
    if end is not None and end not in stops:
        settings.pop("_from_model_config", None)  # which tells Transformers that it may go by the config instead
        write_object(path, settings | {"eos_token_id": [*stops, end]})
        logger.info("Token %d ends a turn, so it is now a stop token in %s.", end, path.name)
