"""Chooses the layers to collapse."""

from bisect import bisect_left

from diffattn.conversion.collapsing.calibration import Rows
from diffattn.conversion.collapsing.layers import Fitted

_CHOICES_AT_ONCE = 3


def most_layers(fitted: Fitted, rows: Rows, max_kl: float) -> list[int]:
    """As many as keep the KL within `max_kl`, taken in the order of the KL that each causes by itself."""

    def is_close(choice: list[int]) -> bool:
        return fitted.measure([choice], rows)[0].kl <= max_kl

    layers = sorted(fitted.errors)
    if is_close(layers):
        return layers
    kl_alone = {}
    for start in range(0, len(layers), _CHOICES_AT_ONCE):
        group = layers[start : start + _CHOICES_AT_ONCE]
        for layer, found in zip(group, fitted.measure([[layer] for layer in group], rows), strict=True):
            kl_alone[layer] = found.kl
    order = sorted(layers, key=lambda layer: kl_alone[layer])
    kept = bisect_left(range(len(order)), True, lo=1, key=lambda count: is_close(order[:-count]))
    return sorted(order[:-kept])
