"""The log that a fine-tuned model carries: one JSON object a line, with λ under a key for each layer."""

from typing import Any

LOG_FILE = "training_log.jsonl"
LAMBDA_PREFIX = "lambda/layer_"


def lambda_by_layer(entry: dict[str, Any]) -> dict[int, float]:
    layers = sorted(int(key.removeprefix(LAMBDA_PREFIX)) for key in entry if key.startswith(LAMBDA_PREFIX))
    return {layer: entry[f"{LAMBDA_PREFIX}{layer}"] for layer in layers}
