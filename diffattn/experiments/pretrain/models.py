"""The models from which a pretraining starts: their shapes, and their random weights."""

import copy
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from diffattn.conversion.conversion import differential_config
from diffattn.core.compat import unsharded
from diffattn.core.families import DIFFLLAMA, MLP_WIDTHS, Layout
from diffattn.errors import SettingsError
from diffattn.experiments.experiment import CONTROL
from diffattn.experiments.pretrain.configs import Size
from diffattn.finetuning.sizing import parameter_sizes
from diffattn.runs.store import Run, Step
from diffattn.weights.loading import free_memory, library_versions
from diffattn.weights.location import Location, locate
from diffattn.weights.model import Checkpoint, require_supported
from diffattn.weights.side_files import copy_side_files, vocabulary_files
from diffattn.weights.skeleton import no_progress_bars
from diffattn.weights.tensors import ComputedTensor, Tensors
from diffattn_settings.commands import Converting

_TOLERANCE = 0.01
_ROUNDING = 0.002  # a rounder width suits a GPU's kernels, and may cost this share of the match


def equal_models(size: Size, names: list[str], changes: dict[str, Any]) -> dict[str, Checkpoint]:
    """Shapes by name, with MLPs so wide that all are as large as the largest. `changes` go into every config."""
    plain = size.plain | changes | {"dtype": "float32"}
    plain = _unborn(size.name, plain).layout.with_true_mlp_width(plain)
    models = {name: _as_arm(size, name, plain) for name in names}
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


def _as_arm(size: Size, name: str, plain: dict[str, Any]) -> Checkpoint:
    source = _unborn(size.name, plain)
    if name == CONTROL:
        return source
    if name == DIFFLLAMA:
        if source.family != "llama" or source.config.num_key_value_heads % 2:
            raise SettingsError(f"diffllama needs a Llama with an even number of KV heads, and {size.name} is not one.")
        return _unborn(size.name, plain | {"model_type": DIFFLLAMA})
    lambda_init = size.lambda_init if name == size.variant else None
    options = Converting(variant=name, layers=size.layers, lambda_init=lambda_init)
    return _unborn(size.name, differential_config(plain, source.layout, options))


@dataclass(kw_only=True)
class Unborn(Checkpoint):
    """A model with shapes, and no weights."""

    lineage: str = ""  # a hash of what it is to be made from, by which its records name their source

    @cached_property
    def tensors(self) -> Tensors:
        state = self.layout.model.state_dict()
        return {
            name: ComputedTensor(t.dtype, tuple(t.shape), partial(torch.ones, t.shape)) for name, t in state.items()
        }

    @cached_property
    def source(self) -> dict[str, Any]:
        return {"repo_id": None, "revision": None, "hash": self.lineage}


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


@torch.no_grad()
def initialized(config: Any, seed: int) -> Any:
    """The groups are independent, and λ starts as the authors publish it. The rest starts as in its family."""
    with unsharded(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)
    if getattr(config, "diff_variant", None) == "v2":  # our heads are twice the authors', for the sake of conversion
        layout = Layout(model)
        for layer in layout.differential:
            model.get_submodule(layout.output(layer)).weight /= 2
    return model


def write_start(model: Checkpoint, seed: int, data: Path, run: Run, step: Step) -> None:
    history = [{"command": "initialize", "seed": seed, "versions": library_versions()}]
    with run.writing(step, {"source": model.source, "steps": history}) as folder:
        with unsharded(), no_progress_bars():
            initialized(model.config, seed).save_pretrained(folder)
        copy_side_files({name: data / name for name in vocabulary_files(locate(data).files)}, model.tokenizer, folder)
    free_memory()
