"""Fits each layer of a model, and measures what replacing some of them does. One layer is in memory at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from diffattn.conversion.collapsing.calibration import Calibration, Rows, fits_on_cpu
from diffattn.conversion.collapsing.fitting import Call, fit
from diffattn.core.families import Layout
from diffattn.modeling_diff.diff_mix import is_added
from diffattn.modeling_diff.modeling_diff import stock_names
from diffattn.weights.logits import finish_logits
from diffattn.weights.model import Checkpoint, config_from_dict
from diffattn.weights.reading import read_file
from diffattn.weights.skeleton import build_skeleton
from diffattn.weights.streaming import streamed
from diffattn.weights.tensors import Tensors, WeightFile

_TOKENS_AT_ONCE = 128  # whose logits exist together


@dataclass(frozen=True)
class Divergence:
    kl: float  # from the differential model, in nats a token
    agreement: float  # the share of tokens at which both have the same top token


def config_without(model: Checkpoint, collapsed: Collection[int]) -> dict[str, Any]:
    kept = [layer for layer in model.layout.differential if layer not in collapsed]
    if kept:
        return model.raw_config | {"diff_layers": kept}
    raw = {key: value for key, value in model.raw_config.items() if not key.startswith("diff_") and key != "auto_map"}
    return raw | {"model_type": model.family, "architectures": [stock_names(model.family)["AutoModelForCausalLM"]]}


class Fitted:
    """A plain equivalent for each differential layer of a model. Their tensors wait in `scratch`."""

    def __init__(self, model: Checkpoint, calibration: Calibration, scratch: Path) -> None:
        self.model = model
        self.errors: dict[int, float] = {}
        self._tensors: dict[int, Tensors] = {}
        self._device = torch.device("cpu" if fits_on_cpu() else "cuda")
        self._plain = Layout(build_skeleton(config_from_dict(config_without(model, model.layout.differential))))
        rows = calibration.fitting
        weights: dict[int, Tensor] = {}

        def weigh(layer: int, module: Any, args: Any, kwargs: Any) -> None:
            # The next norm divides by the size of the residual stream, which is huge at a few tokens.
            stream = args[0] if args else kwargs["hidden_states"]
            weights[layer] = rows.real.to(stream.device) / stream.square().sum(-1).clamp(min=1e-12)

        def on_attention(layer: int, module: Any, args: Any, kwargs: Any) -> None:
            plain = self._plain.module(layer)
            call = Call(args, kwargs, weights.pop(layer))
            self.errors[layer] = fit(module, model.config.variant, plain, call, len(calibration.choosing))
            state = plain.state_dict(prefix=model.layout.attention(layer) + ".")
            path = scratch / f"layer-{layer}.safetensors"
            save_file({name: t.to("cpu", model.tensors[name].dtype).contiguous() for name, t in state.items()}, path)
            self._tensors[layer] = read_file(WeightFile.at(path))
            plain.to("meta")

        with torch.no_grad(), streamed(model.config, model.tensors, "Fitting", device=self._device) as layout:
            for layer in layout.differential:
                whole = layout.model.get_submodule(layout.layers[layer])
                whole.register_forward_pre_hook(partial(weigh, layer), with_kwargs=True)
                layout.module(layer).register_forward_pre_hook(partial(on_attention, layer), with_kwargs=True)
            layout.model(**rows.on(self._device), use_cache=False, logits_to_keep=1)

    def checkpoint(self, collapsed: Collection[int]) -> tuple[dict[str, Any], Tensors]:
        """The config and the tensors of the model with these layers collapsed."""
        layout = self.model.layout
        tensors = {n: t for n, t in self.model.tensors.items() if not (is_added(n) and layout.layer_of(n) in collapsed)}
        for layer in collapsed:
            tensors |= self._tensors[layer]
        return config_without(self.model, collapsed), tensors

    @torch.no_grad()
    def measure(self, choices: Sequence[Collection[int]], rows: Rows) -> list[Divergence]:
        """For each choice of layers to collapse. All run in one batch, after the original, so a layer is read once."""
        count = len(rows)
        states: list[Tensor] = []
        found: list[Divergence] = []

        def on_attention(layer: int, module: Any, args: Any, kwargs: Any, output: Any) -> None:
            plain = self._plain.module(layer)
            prefix = self.model.layout.attention(layer) + "."
            stored = {name.removeprefix(prefix): t.load() for name, t in self._tensors[layer].items()}
            plain.load_state_dict({n: t.to(self._device, torch.float32) for n, t in stored.items()}, assign=True)
            call = Call(args, kwargs, output[0][..., 0])
            for number, choice in enumerate(choices, 1):
                if layer in choice:
                    start = number * count
                    output[0][start : start + count] = call.rows(start, start + count).through(plain)
            plain.to("meta")

        def before_head(head: Any, args: tuple[Tensor]) -> Tensor:
            states.extend(part[rows.real.to(part.device)] for part in args[0].split(count))
            return args[0][:, :0]

        def after_head(head: Any, *_: Any) -> None:
            totals = torch.zeros(len(choices), 2, dtype=torch.float64)
            for parts in zip(*(part.split(_TOKENS_AT_ONCE) for part in states), strict=True):
                wanted, *others = (finish_logits(self.model.config, head.forward(p)).log_softmax(-1) for p in parts)
                for total, other in zip(totals, others, strict=True):
                    total[0] += (wanted.exp() * (wanted - other)).sum().item()
                    total[1] += (wanted.argmax(-1) == other.argmax(-1)).sum().item()
            found.extend(Divergence(max(kl, 0.0), same) for kl, same in (totals / len(states[0])).tolist())

        with streamed(self.model.config, self.model.tensors, "Comparing", device=self._device) as layout:
            for layer in set().union(*choices):
                layout.module(layer).register_forward_hook(partial(on_attention, layer), with_kwargs=True)
            layout.model.get_output_embeddings().register_forward_pre_hook(before_head)
            layout.model.get_output_embeddings().register_forward_hook(after_head, prepend=True)
            layout.model(**rows.on(self._device, 1 + len(choices)), use_cache=False)
        return found
