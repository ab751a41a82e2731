"""The log that a fine-tuned model carries: one JSON object a line, with λ under a key for each layer."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

LOG_FILE = "training_log.jsonl"
LAMBDA_PREFIX = "lambda/layer_"


def lambda_by_layer(entry: dict[str, Any]) -> dict[int, float]:
    layers = sorted(int(key.removeprefix(LAMBDA_PREFIX)) for key in entry if key.startswith(LAMBDA_PREFIX))
    return {layer: entry[f"{LAMBDA_PREFIX}{layer}"] for layer in layers}


def read_curves(folder: Path) -> dict[str, list[tuple[int, float]]]:
    """Each figure by step, and the mean λ too. Empty if the log is missing or some other tool's."""
    curves: dict[str, list[tuple[int, float]]] = {}
    try:
        for entry in map(json.loads, (folder / LOG_FILE).read_text(encoding="utf-8").splitlines()):
            if lambdas := lambda_by_layer(entry):
                entry["lambda"] = fmean(lambdas.values())
            for key, value in entry.items():
                curves.setdefault(key, []).append((int(entry["step"]), float(value)))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OSError):
        return {}
    return curves
