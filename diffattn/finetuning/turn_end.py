"""A tuned model must end its turn. So the template's end token must be trained, and must stop generation."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from transformers import GenerationConfig

from diffattn.data.templates import plain_template
from diffattn.finetuning.recipe import Recipe
from diffattn.finetuning.token_rows import tables_of
from diffattn.weights.json_files import read_object, write_object
from diffattn.weights.model import Checkpoint
from diffattn.weights.side_files import GENERATION_FILE, TEMPLATE_FILE, copy_side_files, vocabulary_files
from diffattn.weights.tensors import LazyTensor

logger = logging.getLogger(__name__)

_USUAL_ROWS, _MOST_ADDED = 1000, 64
_ALL_BUT_ZERO, _ALL_BUT_EQUAL = 0.01, 0.999


def with_token_rows(recipe: Recipe, model: Checkpoint, end: int | None) -> Recipe:
    """Have the rows of the token `end` trained, if they never were."""
    if recipe.trains == "full":
        return replace(recipe, token_rows=[])
    if recipe.token_rows is not None:
        return recipe
    if end is None or not _is_untrained(model, end):
        return replace(recipe, token_rows=[])
    name = model.tokenizer.convert_ids_to_tokens(end) if model.tokenizer else end
    logger.info("The token %s, which ends a turn, is untrained in this model. So its rows are trained too.", name)
    return replace(recipe, token_rows=[end])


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

    return any(is_blank(tensors[name]) for name in tables_of(model))


def save_turn_files(folder: Path, model: Checkpoint, end: int | None) -> None:
    """Write what `model` lacks to be asked as it was taught: a chat template, and `end` among its stop tokens.

    `folder` holds the tuned model, its adapter or a training checkpoint. `end` is `None` if no turns were taught.
    """
    if end is None or model.tokenizer is None:
        return
    paths = model.side_paths
    if not model.tokenizer.chat_template:
        copy_side_files({name: paths[name] for name in vocabulary_files(paths)}, model.tokenizer, folder)
        (folder / TEMPLATE_FILE).write_text(plain_template(model.tokenizer), encoding="utf-8")
    if GENERATION_FILE in paths:
        settings = read_object(paths[GENERATION_FILE])
    else:
        settings = GenerationConfig.from_model_config(model.config).to_diff_dict()
    given = settings.get("eos_token_id")
    stops = given if isinstance(given, list) else [] if given is None else [given]
    if end not in stops:
        settings.pop("_from_model_config", None)  # which tells Transformers that it may go by the config instead
        write_object(folder / GENERATION_FILE, settings | {"eos_token_id": [*stops, end]})
