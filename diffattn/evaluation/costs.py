"""What a loaded model costs, and its λ."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from accelerate.utils import align_module_device

from diffattn.core.families import diffllama_lambda, is_diffllama_attention
from diffattn.evaluation.subject import Subject
from diffattn.weights.model import Checkpoint


def describe(subject: Subject, checkpoint: Checkpoint) -> dict[str, Any]:
    """It has no speeds, since a model that is timed by itself on a busy machine can be off by a factor of three."""
    ids = subject.encoder.bos + subject.encoder.tokens("The river runs to the sea.")
    with _noting_lambdas(subject) as lambdas:
        logits, cache = subject.extend(ids[:2])
    return {
        "model_type": checkpoint.config.model_type,
        "variant": checkpoint.variant,
        "finite": not logits.isnan().any().item(),
        "parameters": subject.model.num_parameters(),
        "cache_bytes_per_token": _bytes_in(cache) // 2,
        "lambda_by_layer": sorted(lambdas.items()),
    }


@contextmanager
def _noting_lambdas(subject: Subject) -> Iterator[dict[int, float]]:
    """λ by layer. It is read within each mix's call, since a hook sees an offloaded module without its weights."""
    lambdas: dict[int, float] = {}
    for module in filter(is_diffllama_attention, subject.model.modules()):
        with align_module_device(module):
            lambdas[module.layer_idx] = diffllama_lambda(module).item()

    def noting(mix: Any, combine: Any, x: Any, *outputs: Any) -> Any:
        lambdas[mix.layer_idx] = mix.lam(x).mean().item()
        return combine(x, *outputs)

    with ExitStack() as patches:
        for mix in subject.mixes:
            mix.combine = partial(noting, mix, mix.combine)  # type: ignore[method-assign]
            patches.callback(delattr, mix, "combine")
        yield lambdas


def _bytes_in(cache: Any) -> int:
    tensors = [getattr(layer, name, None) for layer in getattr(cache, "layers", []) for name in ("keys", "values")]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
