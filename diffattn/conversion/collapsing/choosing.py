"""Chooses the layers to collapse."""

from collections.abc import Sequence

from diffattn.conversion.collapsing.calibration import Rows
from diffattn.conversion.collapsing.layers import Fitted

_CHOICES_AT_ONCE = 3


def most_layers(fitted: Fitted, rows: Rows, max_kl: float) -> list[int]:
    """As many as keep the KL within `max_kl`, taken in the order of the KL that each causes by itself."""

    def kl_of(choices: Sequence[Sequence[int]]) -> list[float]:
        groups = (choices[start : start + _CHOICES_AT_ONCE] for start in range(0, len(choices), _CHOICES_AT_ONCE))
        return [found.kl for group in groups for found in fitted.measure(group, rows)]

    layers = sorted(fitted.errors)
    if kl_of([layers])[0] <= max_kl:
        return layers
    order = [layer for _, layer in sorted(zip(kl_of([[layer] for layer in layers]), layers, strict=True))]
    fits, fails = 0, len(order)
    while fails - fits > 1:
        middle = (fits + fails) // 2
        fits, fails = (middle, fails) if kl_of([order[:middle]])[0] <= max_kl else (fits, middle)
    return sorted(order[:fits])
