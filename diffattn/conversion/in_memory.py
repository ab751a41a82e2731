"""Converts a model that is already loaded."""

import copy
from types import MethodType
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from diffattn.conversion.conversion import differential_config
from diffattn.conversion.verification import LOGIT_TOLERANCE, is_close, refusing_a_misfit
from diffattn.core.compat import become
from diffattn.core.families import Layout, head_of, is_listed
from diffattn.core.interface import takes
from diffattn.errors import CheckpointError, VerificationError
from diffattn.modeling_diff.diff_config import DiffConfig
from diffattn.weights.model import config_from_dict, require_supported
from diffattn.weights.projections import new_tensors
from diffattn.weights.skeleton import build_skeleton
from diffattn.weights.tensors import ComputedTensor, Tensors
from diffattn_settings.commands import ConvertModel

# In 16 bits, a kernel may round differently when it is given twice the heads.
_TOLERANCE_IN_16_BITS = 0.05


@takes(ConvertModel)
def convert_model(options: ConvertModel) -> Any:
    """Give a loaded model differential attention, and return it.

    Like PEFT's `get_peft_model`, this changes the model in place. Its tensors stay where they are, and the new ones
    are put beside them.
    """
    model = options.model
    _check(model)
    if model.get_output_embeddings() is None:  # It may have been loaded from a language model's files.
        model.config.architectures = [type(model).__name__]
    config = config_from_dict(differential_config(model.config.to_dict(), Layout(model), options))
    skeleton = build_skeleton(config, model.dtype)
    if not issubclass(type(skeleton), type(model)):
        raise CheckpointError(f"This is a {type(model).__name__}. Give a {type(skeleton).__bases__[1].__name__}.")
    expected = _logits(model) if options.verify or not is_listed(model.config) else None

    layout = Layout(skeleton)
    for layer in layout.differential:
        with refusing_a_misfit(model.config, "it holds its queries in a form of its own"):
            _add_second_group(model.get_submodule(layout.attention(layer)), layout, layer)
    _adopt_config(model, config)
    for ours, theirs in ((skeleton, model), (skeleton.base_model, model.base_model)):
        become(theirs, ours)
        _rebind_forward(theirs)

    if expected is not None:
        tolerance = LOGIT_TOLERANCE if model.dtype.itemsize >= 4 else _TOLERANCE_IN_16_BITS
        with refusing_a_misfit(model.config):
            found = _logits(model)
        if not is_close(expected, found, tolerance):
            difference = (found - expected).abs().max()
            raise VerificationError(
                f"The converted model's logits differ from the source's by up to {difference:.3g}. "
                "Load the source again, and please report this with its config."
            )
    return model


def _check(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise CheckpointError(
            f"convert_model takes a Transformers model, not a {type(model).__name__}. For a folder or a Hub id, use "
            "`convert`. For a PEFT model, call `merge_and_unload` first."
        )
    if isinstance(model.config, DiffConfig):
        raise CheckpointError("This model is already converted.")
    require_supported(model.config.to_dict(), "This model")
    if head_of(model) is None:
        raise CheckpointError(f"This is a {type(model).__name__}. Give a causal language model, or its classifier.")
    if getattr(model, "is_quantized", False):
        raise CheckpointError("This model is quantized. Run `convert` on its checkpoint, and quantize the result.")
    if any(".lora_" in name or isinstance(p, DTensor) or not p.numel() for name, p in model.named_parameters()):
        raise CheckpointError("This model is sharded or has an adapter. Convert it before either.")


def _add_second_group(attention: Any, layout: Layout, layer: int) -> None:
    template = layout.module(layer)
    prefix = layout.attention(layer) + "."
    first: Tensors = {}
    for name in {name for name, _ in layout.model.config.variant.twins(template.heads).values()}:
        module = getattr(attention, name)
        with align_module_device(module):  # which fetches offloaded weights
            weight = module.weight
            device = weight.device
            first |= {f"{prefix}{name}.{k}": ComputedTensor.holding(t.data) for k, t in module.state_dict().items()}
    added = new_tensors(first, layout, layer)
    state = {name.removeprefix(prefix): t.load().to(device, copy=True).contiguous() for name, t in added.items()}
    template.load_state_dict(state, strict=False, assign=True)
    attention.__class__ = type(template)
    attention.heads = template.heads
    attention.splits_keys = template.splits_keys
    attention.heads_per_twin = template.heads_per_twin
    attention.twin = template.twin.train(attention.training).requires_grad_(weight.requires_grad)
    attention.diff_mix = template.diff_mix.train(attention.training)
    _rebind_forward(attention)


def _rebind_forward(module: Any) -> None:
    """Accelerate's hooks keep the `forward` of the class that a module had when they were attached."""
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = MethodType(type(module).forward, module)


def _adopt_config(model: Any, config: Any) -> None:
    """The old config may be shared with another model, and holds the choice of backends."""
    old = model.config
    new = copy.copy(old)
    new.__class__ = type(config)
    vars(new).pop("model_type", None)
    for key, value in vars(config).items():
        if key.startswith("diff_") or key in ("auto_map", "architectures"):
            vars(new)[key] = value
    for module in model.modules():
        if vars(module).get("config") is old:
            module.config = new


@torch.no_grad()
def _logits(model: Any) -> torch.Tensor:
    modes = {module: module.training for module in model.modules()}
    embedding = model.get_input_embeddings()
    ids = torch.randint(embedding.num_embeddings // 2, (1, 32), generator=torch.Generator().manual_seed(0))
    if not has_offloaded_params(embedding):
        ids = ids.to(embedding.weight.device)
    logits = model.eval()(ids, use_cache=False).logits
    for module, mode in modes.items():
        module.training = mode
    return logits.float()
