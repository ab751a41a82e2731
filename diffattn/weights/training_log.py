"""The log that a fine-tuned model carries: one JSON object a line, with λ under a key for each layer."""

import json
from pathlib import Path
from typing import Any

LOG_FILE = "training_log.jsonl"
LAMBDA_PREFIX = "lambda/layer_"


def lambda_by_layer(entry: dict[str, Any]) -> dict[int, float]:
    layers = sorted(int(key.removeprefix(LAMBDA_PREFIX)) for key in entry if key.startswith(LAMBDA_PREFIX))
    return {layer: entry[f"{LAMBDA_PREFIX}{layer}"] for layer in layers}


def read_log(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / LOG_FILE).read_text(encoding="utf-8").splitlines()]


def read_lambdas(folder: Path) -> dict[int, dict[int, float]]:
    """λ by step and layer. Empty if the log is missing or some other tool's, since nothing depends on it."""
    try:
        by_step = {int(entry["step"]): lambda_by_layer(entry) for entry in read_log(folder)}
        return {step: {n: float(value) for n, value in found.items()} for step, found in by_step.items() if found}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OSError):
        return {}
