"""What a run will take, worked out before any weight is loaded."""

from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.skeleton import build_skeleton
from diffattn.stages.finetune.matching import Match
from diffattn.stages.finetune.recipe import Recipe
from diffattn.stages.finetune.trainable import make_trainable

# A checkpoint holds each trained weight and Adam's two moments, in fp32.
_CHECKPOINT_BYTES_PER_PARAMETER = 12


def count_trained(checkpoint: Checkpoint, recipe: Recipe, match: Match | None = None) -> int:
    model = make_trainable(build_skeleton(checkpoint.config), checkpoint, recipe, match)
    tied = checkpoint.layout.head if checkpoint.layout.tied else None  # a skeleton keeps it apart
    return sum(p.numel() for name, p in model.named_parameters() if p.requires_grad and name != tied)


def disk_needed(checkpoint: Checkpoint, recipe: Recipe, match: Match | None = None) -> int:
    """The most bytes that a run needs: for the merged model, the kept checkpoints and the one being written."""
    merged = sum(t.nbytes * max(1, recipe.dtype.itemsize // t.dtype.itemsize) for t in checkpoint.tensors.values())
    saved = (recipe.keep_checkpoints + 1) * _CHECKPOINT_BYTES_PER_PARAMETER * count_trained(checkpoint, recipe, match)
    return merged + saved
