"""A tuned model must end its turn, so the token that ends one is trained if it never was."""

import logging
from dataclasses import replace

import torch

from diffattn.finetuning.token_rows import tables_of
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe
from diffattn.weights.tensors import LazyTensor

logger = logging.getLogger(__name__)

_USUAL_ROWS = 1000
_MOST_ADDED = 64
_ALL_BUT_ZERO = 0.01  # of a usual row's norm
_ALL_BUT_EQUAL = 0.999  # as a cosine


def with_token_rows(recipe: Recipe, model: Checkpoint, end: int | None) -> Recipe:
    """Have the rows of the token `end` trained, if they never were."""
    if recipe.method.every_weight:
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
    tensors = model.layout.with_tied_head(model.tensors)
    added = model.tokenizer.added_tokens_decoder if model.tokenizer else ()
    nearest = sorted(added, key=lambda other: abs(other - token))[:_MOST_ADDED]
    return any(_is_blank(tensors[name], token, nearest) for name in tables_of(model))


def _is_blank(matrix: LazyTensor, token: int, added: list[int]) -> bool:
    others = [other for other in added if other != token and other < matrix.shape[0]]
    ids = torch.tensor([token, *others])
    first = int(ids.min())
    rows = matrix.rows(first, int(ids.max()) + 1).load()[ids - first].float()
    usual_norm = matrix.rows(0, min(_USUAL_ROWS, matrix.shape[0])).load().float().norm(dim=1).median()
    is_zero = rows[0].norm() < _ALL_BUT_ZERO * usual_norm
    has_equal = (torch.cosine_similarity(rows[1:], rows[:1]) > _ALL_BUT_EQUAL).any()
    return bool(is_zero or has_equal)
