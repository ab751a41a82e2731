"""Gives a model a longer context, by scaling the rotary positions of the layers that see all of it."""

from typing import Any

from diffattn.errors import SettingsError
from diffattn.weights.computed import Computed
from diffattn.weights.model import Checkpoint, with_text_setting


def with_context(model: Checkpoint, length: int) -> Checkpoint:
    """The same tensors with another config, to be written as a model of its own."""
    rope = getattr(model.text_config, "rope_parameters", None)
    if not rope:
        raise SettingsError(f"--context-length scales rotary positions, and {model.name} has none. Leave it out.")
    if length <= model.context:
        raise SettingsError(f"The context of {model.name} is {model.context:,} already. Leave out --context-length.")
    if "rope_type" in rope:
        rope = _scaled(rope, model, length)
    else:
        rope = {kind: own and (own if "sliding" in kind else _scaled(own, model, length)) for kind, own in rope.items()}
    raw = model.raw_config
    for key, value in (("rope_parameters", rope), ("rope_scaling", None), ("max_position_embeddings", length)):
        raw = with_text_setting(raw, key, value)
    del raw.get("text_config", raw)["rope_scaling"]  # the earlier name, which would win
    return Computed.of(model, raw, model.tensors)


def _scaled(rope: dict[str, Any], model: Checkpoint, length: int) -> dict[str, Any]:
    """YaRN (Peng et al., 2023), unless the model has a scaling of its own."""
    kind, factor = rope["rope_type"], length / model.context
    if kind == "default":
        return rope | {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": model.context}
    if kind not in ("yarn", "linear", "llama3"):
        raise SettingsError(f"The `{kind}` positions of {model.name} cannot be scaled. Leave out --context-length.")
    return rope | {"factor": rope["factor"] * factor}
