"""What a loaded model costs, and its λ."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import fmean, median
from typing import Any

from accelerate.utils import align_module_device

from diffattn.core.families import diffllama_lambda, is_diffllama_attention
from diffattn.evaluation.subject import Subject
from diffattn.weights.model import Checkpoint
from diffattn.weights.training_log import LOG_FILE, read_lambdas

_DECODED = 8


def describe(subject: Subject, checkpoint: Checkpoint, length: int) -> dict[str, Any]:
    """A model's size and speed. The speeds are rough, since each model is timed only briefly and by itself."""
    text = "The river runs to the sea. " * (length // 6 + 1)
    ids = (subject.encoder.bos + subject.encoder.tokens(text))[: length - _DECODED]
    with _noting_lambdas(subject) as lambdas:
        first_logits, short_cache = subject.extend(ids[:2])
    prefills = [_timed(subject, ids, None) for _ in range(3)]
    _, cache = prefills[-1]
    steps = [_timed(subject, ids[-1:], cache) for _ in range(_DECODED)]
    return {
        "model_type": checkpoint.config.model_type,
        "variant": checkpoint.variant,
        "finite": not first_logits.isnan().any().item(),
        "parameters": subject.model.num_parameters(),
        "cache_bytes_per_token": _bytes_in(short_cache) // 2,
        "prefill_tokens_per_second": len(ids) / median(seconds for seconds, _ in prefills),
        "decode_tokens_per_second": 1 / median(seconds for seconds, _ in steps),
        "lambda_by_layer": sorted(lambdas.items()),
        "lambda_over_training": _lambda_history(checkpoint),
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


def _timed(subject: Subject, tokens: list[int], cache: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    logits, cache = subject.extend(tokens, cache)
    logits[0].item()  # waits for the device
    return time.perf_counter() - started, cache


def _bytes_in(cache: Any) -> int:
    tensors = [getattr(layer, name, None) for layer in getattr(cache, "layers", []) for name in ("keys", "values")]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def _lambda_history(checkpoint: Checkpoint) -> list[dict[str, float]]:
    if LOG_FILE not in checkpoint.origin.files:
        return []
    checkpoint.origin.fetch([LOG_FILE])
    by_step = {step: list(found.values()) for step, found in read_lambdas(checkpoint.origin.folder).items()}
    return [{"step": step, "mean": fmean(v), "min": min(v), "max": max(v)} for step, v in by_step.items()]
