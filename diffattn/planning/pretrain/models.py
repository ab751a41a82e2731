"""The shapes of the models that a pretraining compares."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from diffattn.conversion.conversion import differential_config
from diffattn.core.families import DIFFLLAMA, MLP_WIDTHS
from diffattn.errors import SettingsError
from diffattn.finetuning.sizing import parameter_sizes
from diffattn.planning.arms import CONTROL
from diffattn.planning.pretrain.configs import Size
from diffattn.weights.location import Location
from diffattn.weights.model import Checkpoint, require_supported
from diffattn.weights.unborn import Unborn
from diffattn_settings.commands import Converting

_TOLERANCE = 0.01
_ROUNDING = 0.002  # a rounder width suits a GPU's kernels, and may cost this share of the match


def equal_models(size: Size, arms: Mapping[str, Converting], changes: dict[str, Any]) -> dict[str, Unborn]:
    """Shapes by name, with MLPs so wide that all are as large as the largest. `changes` go into every config."""
    plain = size.plain | changes | {"dtype": "float32"}
    plain = _unborn(size.name, plain).layout.with_true_mlp_width(plain)
    models = {name: _as_arm(size, conversion, plain) for name, conversion in arms.items()}
    wanted = max(map(_count, models.values()))
    for name, model in models.items():
        key, width, growth = _mlp_of(model)
        if key and _count(model) < wanted:
            exact = width + (wanted - _count(model)) / growth
            room = min(_ROUNDING * wanted / growth, _TOLERANCE * exact)
            width = _rounded(exact, room, model.has_experts)
            model = _unborn(model.name, model.raw_config | {key: width})
        if abs(_count(model) - wanted) > _TOLERANCE * wanted:
            raise SettingsError(
                f"No MLP width brings {name} within 1% of the {wanted:,} parameters of the largest model of "
                f"{size.name}. Use a larger config, or train one variant without --control."
            )
        models[name] = model
    return models


def _rounded(exact: float, room: float, has_experts: bool) -> int:
    """The roundest width within `room`. The kernel for experts takes only multiples of 8."""
    for step in (128, 64, 32, 16, 8):
        width = step * round(exact / step)
        if abs(width - exact) <= room:
            return width
    return width if has_experts else round(exact)


def _as_arm(size: Size, conversion: Converting, plain: dict[str, Any]) -> Unborn:
    source, variant = _unborn(size.name, plain), conversion.variant
    if variant in (CONTROL, DIFFLLAMA) and (conversion.layers, conversion.lambda_init) != (None, None):
        raise SettingsError("diffllama takes neither `layers` nor `lambda_init`. Leave them out.")
    if variant == CONTROL:
        return source
    if variant == DIFFLLAMA:
        if source.family != "llama" or source.config.num_key_value_heads % 2:
            raise SettingsError(f"diffllama needs a Llama with an even number of KV heads, and {size.name} is not one.")
        return _unborn(size.name, plain | {"model_type": DIFFLLAMA})
    if conversion.layers is None:
        conversion = replace(conversion, layers=size.layers)
    if conversion.lambda_init is None and variant == size.variant:
        conversion = replace(conversion, lambda_init=size.lambda_init)
    return _unborn(size.name, differential_config(plain, source.layout, conversion))


def shape_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """What tells the configs of a size's arms apart."""
    conversion = {key: config.get(f"diff_{key}") for key in ("variant", "layers", "lambda_init")}
    return conversion | {key: config[key] for key in MLP_WIDTHS if config.get(key)}


def _unborn(name: str, raw: dict[str, Any]) -> Unborn:
    return Unborn(Location.nowhere(name), raw, require_supported(raw, name))


def _count(model: Checkpoint) -> int:
    return sum(parameter_sizes(model).values())


def _mlp_of(model: Checkpoint) -> tuple[str | None, int, float]:
    """The setting for the MLP's width, its value, and the parameters that one more unit adds."""
    for key in MLP_WIDTHS:
        width = getattr(model.config, key, 0)
        width = 4 * model.config.hidden_size if width is None else width
        if isinstance(width, int) and width > 0:
            added = _count(_unborn(model.name, model.raw_config | {key: width + 256})) - _count(model)
            if added > 0:
                return key, width, added / 256
    return None, 0, 0
