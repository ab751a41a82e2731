"""Outliers in attention logits and activations, and what quantization costs."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffattn.data.encoding import Encoder
from diffattn.evaluation.maps.probe import NotProbeable, probing
from diffattn.evaluation.settings import Measure, Outcome, Settings
from diffattn.evaluation.tasks.perplexity import OnText, block_losses
from diffattn.inference.subject import Subject
from diffattn.modeling_diff.diff_mix import Mix

WINDOW_TOKENS = 256
WEIGHT_GROUP = 64


class Magnitudes:
    """The largest and the median of many absolute values. A histogram gives the median to half a percent."""

    _OCTAVES = 32
    _BINS = 8192

    def __init__(self) -> None:
        self.largest = 0.0
        self._counts = torch.zeros(self._BINS, dtype=torch.float64)

    def add(self, values: Tensor) -> None:
        values = values.float().abs()
        self.largest = max(self.largest, values.max().item())
        octaves = values.log2().nan_to_num().clamp(-self._OCTAVES, self._OCTAVES)
        self._counts += octaves.histc(self._BINS, -self._OCTAVES, self._OCTAVES).cpu()

    def add_visible(self, logits: Tensor, visible: Tensor) -> Tensor:
        self.add(logits[..., visible])
        return logits

    @property
    def median(self) -> float:
        middle = torch.searchsorted(self._counts.cumsum(0), self._counts.sum() / 2).item()
        return 2 ** (((middle + 0.5) / self._BINS * 2 - 1) * self._OCTAVES)


class _OnShortWindows(OnText):
    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        super().__init__(settings, encoder, min(WINDOW_TOKENS, *settings.lengths), 2 * settings.samples)


class Outliers(_OnShortWindows):
    name = "outliers"
    measures: Mapping[str, Measure] = {
        "largest_logit": Measure("largest attention logit", style=".1f"),
        "median_logit": Measure("median attention logit", style=".2f"),
        "largest_activation": Measure("largest hidden activation", style=".1f"),
        "median_activation": Measure("median hidden activation", style=".2f"),
    }

    def run(self, subject: Subject) -> Outcome:
        found = subject.one_by_one(self.examples, partial(_magnitudes, subject))
        return Outcome({key: [own[key] for own in found] for key in self.measures})


def _magnitudes(subject: Subject, ids: list[int]) -> dict[str, float]:
    """The activations are those that pass from layer to layer."""
    logits, activations = Magnitudes(), Magnitudes()
    with probing(subject.model, logits.add_visible):
        output = subject.model(subject.tensor([ids]), use_cache=False, logits_to_keep=1, output_hidden_states=True)
    for states in output.hidden_states[1:-1] or output.hidden_states:  # the last has been normalised
        activations.add(states)
    kinds = {"logit": logits, "activation": activations}
    return {f"{what}_{kind}": getattr(kinds[kind], what) for kind in kinds for what in ("largest", "median")}


def quantize(values: Tensor, bits: int) -> Tensor:
    """Absmax along the last dimension: round to the nearest of 2^bits − 1 evenly spaced levels."""
    step = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return (values / step).round() * step


def quantized_logits(model: Any, bits: int) -> AbstractContextManager[Any]:
    """A key that the query cannot see must not set the scale."""
    return probing(model, lambda logits, visible: quantize(logits * visible, bits))


@contextmanager
def quantized_weights(model: Any, bits: int) -> Iterator[None]:
    """Round each matrix for the duration of its module's call. The embeddings and λ's weights are spared."""
    kept = (model.get_input_embeddings(), model.get_output_embeddings())
    originals: dict[Any, Tensor] = {}

    def matrices(module: torch.nn.Module) -> list[Tensor]:
        return [parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1]

    def swap_in(module: torch.nn.Module, args: Any) -> None:
        for weight in matrices(module):
            group = WEIGHT_GROUP if weight.shape[-1] % WEIGHT_GROUP == 0 else weight.shape[-1]
            originals[weight] = weight.data
            weight.data = quantize(weight.float().reshape(-1, group), bits).view(weight.shape).to(weight.dtype)

    def swap_out(module: torch.nn.Module, args: Any, output: Any) -> None:
        for weight in matrices(module):
            weight.data = originals.pop(weight)

    with ExitStack() as hooks:
        for module in model.modules():
            if matrices(module) and module not in kept and not isinstance(module, Mix | torch.nn.Embedding):
                hooks.enter_context(module.register_forward_pre_hook(swap_in))
                hooks.enter_context(module.register_forward_hook(swap_out, always_call=True))
        yield


class Quantization(_OnShortWindows):
    name = "quantization"
    measures: Mapping[str, Measure] = {
        **{f"logits_{n}": Measure(f"loss added by {n}-bit attention logits", style=".4f") for n in (16, 8, 6, 4)},
        **{f"weights_{n}": Measure(f"loss added by {n}-bit weights", style=".4f") for n in (8, 4)},
    }

    def run(self, subject: Subject) -> Outcome:
        def measured() -> Tensor:
            return torch.tensor(block_losses(subject.score(self.examples)), dtype=torch.float64)

        model = subject.model
        exact = measured()
        outcome = Outcome(details={"loss": {"exact": exact.mean().item()}})
        keeps_weights = getattr(model, "is_quantized", False) or any(p.is_meta for p in model.parameters())
        for key in self.measures:
            what, bits = key.split("_")
            if what == "weights" and keeps_weights:
                outcome.note = "Weights were not rounded: they are quantized or offloaded already."
                continue
            quantized = quantized_weights if what == "weights" else quantized_logits
            try:
                with quantized(model, int(bits)):
                    losses = measured()
            except NotProbeable as reason:
                outcome.note = f"Attention logits were not rounded: {reason}."
                continue
            outcome.scores[key] = (losses - exact).tolist()
            outcome.details["loss"][key] = losses.mean().item()
        return outcome
