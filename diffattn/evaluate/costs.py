"""What a loaded model costs, and its λ."""

import json
import time
from contextlib import ExitStack
from statistics import median
from typing import Any

from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.training_log import LOG_FILE, lambda_by_layer
from diffattn.evaluate.subject import Subject

_DECODED = 8


def describe(subject: Subject, checkpoint: Checkpoint, length: int) -> dict[str, Any]:
    """Speeds are rough: models run one after another, and each is timed for a moment."""
    model, encoder = subject.model, subject.encoder
    ids = (encoder.bos + encoder.tokens("The river runs to the sea. " * length))[: length - _DECODED]
    lambdas: dict[int, float] = {}
    with ExitStack() as hooks:  # this pass also warms up
        for mix in subject.mixes:
            hooks.enter_context(
                mix.register_forward_hook(
                    lambda m, args, _: lambdas.update({m.layer_idx: m.lam(args[0]).mean().item()})
                )
            )
        cache = model(subject.tensor([ids[:2]]), use_cache=True).past_key_values
    held = [
        t
        for layer in cache.layers
        for t in (getattr(layer, "keys", None), getattr(layer, "values", None))
        if t is not None
    ]

    def timed(tokens: list[int], cache: Any) -> tuple[float, Any]:
        started = time.perf_counter()
        output = model(subject.tensor([tokens]), past_key_values=cache, use_cache=True, logits_to_keep=1)
        output.logits[0, -1, 0].item()  # waits for the device
        return time.perf_counter() - started, output.past_key_values

    prefills = [timed(ids, None) for _ in range(3)]
    steps = [timed(ids[-1:], prefills[-1][1])[0] for _ in range(_DECODED)]
    return {
        "model_type": checkpoint.config.model_type,
        "variant": checkpoint.variant,
        "parameters": model.num_parameters(),
        "cache_bytes_per_token": sum(tensor.nbytes for tensor in held) // 2,
        "prefill_tokens_per_second": len(ids) / median(seconds for seconds, _ in prefills),
        "decode_tokens_per_second": 1 / median(steps),
        "lambda_by_layer": sorted(lambdas.items()),
        "lambda_over_training": _lambda_history(checkpoint),
    }


def _lambda_history(checkpoint: Checkpoint) -> list[dict[str, float]]:
    if LOG_FILE not in checkpoint.location.files:
        return []
    checkpoint.location.fetch([LOG_FILE])
    history = {}
    try:
        for entry in map(json.loads, (checkpoint.location.folder / LOG_FILE).read_text(encoding="utf-8").splitlines()):
            if values := [float(value) for value in lambda_by_layer(entry).values()]:
                step = int(entry["step"])
                history[step] = {
                    "step": step,
                    "mean": sum(values) / len(values),
                    "min": min(values),
                    "max": max(values),
                }
    except (ValueError, TypeError, KeyError, OSError):
        return []  # some other tool's log; it feeds only a chart
    return list(history.values())
