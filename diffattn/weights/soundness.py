"""Finds weights that are not numbers, as a run that diverged leaves them."""

from diffattn.core.activity import doing
from diffattn.errors import CheckpointError
from diffattn.weights.model import Checkpoint
from diffattn.weights.tensors import LazyTensor

_NUMBERS_AT_ONCE = 1 << 24


def require_finite(model: Checkpoint) -> None:
    """Read all the weights. A lone number does not count, since old files store a mask's −∞ as one."""
    weights = {name: t for name, t in model.stored_tensors().items() if t.dtype.is_floating_point and t.shape}
    with doing("checking the weights", len(weights), " tensors") as progress:
        for name, tensor in weights.items():
            if not _is_finite(tensor):
                raise not_finite(model, name)
            progress.advance()


def _is_finite(tensor: LazyTensor) -> bool:
    return all(part.float().isfinite().all() for part in tensor.load().flatten().split(_NUMBERS_AT_ONCE))


def not_finite(model: Checkpoint, where: str) -> CheckpointError:
    return CheckpointError(
        f"{model.name} has NaN or infinity in {where}, so its output means nothing. "
        "Use an earlier checkpoint, or train it again with a lower rate."
    )
