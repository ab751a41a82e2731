"""Loads a model and chooses which of its parameters a recipe trains."""

import re
from collections.abc import Collection
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_enabled
from transformers.pytorch_utils import Conv1D

from diffattn.core.compat import dtypes_on_loading
from diffattn.errors import SettingsError
from diffattn.modeling_diff.diff_heads import features
from diffattn.modeling_diff.diff_mix import MIX_NAME, is_added
from diffattn.runs.plan import Match
from diffattn.weights.loading import for_text_alone
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe
from diffattn.weights.skeleton import build_skeleton
from diffattn.weights.temperature import add_temperatures
from diffattn.weights.trained import is_small


def load_model(checkpoint: Checkpoint, recipe: Recipe, device: torch.device, base_name: str) -> Any:
    if _gets_weights_later() and not recipe.load_in_4bit:
        return _blank_model(checkpoint, recipe, base_name)
    placement = {"device_map": {"": device}} if recipe.load_in_4bit else {}
    try:
        model = checkpoint.from_pretrained(
            dtype=recipe.dtype,
            attn_implementation=recipe.attn_implementation,
            four_bit=recipe.load_in_4bit,
            **placement,
        )
    except (ImportError, ValueError) as error:
        if not (recipe.load_in_4bit or recipe.attn_implementation):
            raise
        raise SettingsError(f"The model does not load with this recipe: {' '.join(str(error).split())}") from error
    if is_deepspeed_zero3_enabled():
        _restore_buffers(model, checkpoint)
    model.name_or_path = base_name  # PEFT records this as the adapter's base
    return model


def _gets_weights_later() -> bool:
    """FSDP sends each rank its shard of the first rank's weights."""
    return is_fsdp_enabled() and torch.distributed.get_rank() > 0


def _blank_model(checkpoint: Checkpoint, recipe: Recipe, base_name: str) -> Any:
    """With the dtypes that loading gives. Memory that is never written is not taken from the machine."""
    backend = for_text_alone(checkpoint.config, recipe.attn_implementation)
    model = build_skeleton(checkpoint.config, recipe.dtype, attn_implementation=backend)
    shapes = model.state_dict()
    dtypes = zip(shapes.items(), dtypes_on_loading(model, list(shapes)), strict=True)
    model.load_state_dict({name: torch.empty(meta.shape, dtype=dtype) for (name, meta), dtype in dtypes}, assign=True)
    if checkpoint.layout.tied:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    model.name_or_path = base_name
    return model


def _restore_buffers(model: Any, checkpoint: Checkpoint) -> None:
    """ZeRO-3 builds a model in 16 bits, which rounds the buffers that no file holds, such as RoPE's frequencies."""
    skeleton = checkpoint.layout.model
    stored = skeleton.state_dict()
    for name, exact in skeleton.named_buffers():
        if name not in stored:
            buffer = model.get_buffer(name)
            buffer.data = exact.to(buffer.device, copy=True)


def make_trainable(
    model: Any, checkpoint: Checkpoint, recipe: Recipe, match: Match | None, sharding: str | None = None
) -> Any:
    """What is trained is held in fp32, since 16 bits would round most updates away. DeepSpeed sees to that itself."""
    widens = sharding != "DeepSpeed"
    if recipe.method.is_lora:
        return get_peft_model(model, lora_config(checkpoint, recipe, match), autocast_adapter_dtype=widens)
    if recipe.method.is_temperature:
        add_temperatures(model, checkpoint.layout)
    is_trained: Any = {
        "second-map": (lambda name: name in match.twinned) if match else is_added,
        "attention": checkpoint.layout.in_attention,
        "full": checkpoint.layout.in_language_model,
        "temperature": is_small,
    }[recipe.trains]
    is_blank = sharding == "FSDP" and _gets_weights_later()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(is_trained(name) and checkpoint.layout.takes_gradients(name))
        if parameter.requires_grad and widens:
            parameter.data = torch.empty_like(parameter, dtype=torch.float32) if is_blank else parameter.data.float()
    return model


def _lora_targets(checkpoint: Checkpoint, recipe: Recipe, match: Match | None) -> dict[str, int]:
    """The modules that get an adapter, and the parameters that each has for one rank."""
    layout = checkpoint.layout
    # Experts are fused into tensors that are not linear layers, and PEFT would take `up_proj` to mean them.
    only_attention = recipe.lora_targets == "attention" or checkpoint.has_experts
    is_target: Any = layout.in_attention if only_attention else layout.within_layer
    found = {
        name: sum(features(module))
        for name, module in layout.model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and is_target(name) and not layout.in_state_space(name)
        if layout.takes_gradients(name)
    }
    if match and match.targets:
        found = {name: size for name, size in found.items() if layout.within_layer(name) in match.targets}
        if not found:
            raise SettingsError(f"{checkpoint.name} has none of the modules that the adapter of --match trains.")
    return found


def count_lora(checkpoint: Checkpoint, recipe: Recipe, match: Match | None) -> int:
    """What PEFT will train. Letting it build the adapters to count them would take seconds for a large model."""
    config = lora_config(checkpoint, recipe, match)
    per_rank = _lora_targets(checkpoint, recipe, match)
    adapters = sum(count * config.rank_pattern.get(name, config.r) for name, count in per_rank.items())
    return adapters + _count_mixes(checkpoint)


def _count_mixes(checkpoint: Checkpoint) -> int:
    return sum(parameter.numel() for name, parameter in checkpoint.layout.model.named_parameters() if is_small(name))


def lora_config(checkpoint: Checkpoint, recipe: Recipe, match: Match | None) -> LoraConfig:
    layout = checkpoint.layout
    per_rank = _lora_targets(checkpoint, recipe, match)
    rank = recipe.lora_rank
    raised: list[str] = []
    if match is not None:
        budget = match.parameters - _count_mixes(checkpoint)
        by_kind = sorted(per_rank, key=lambda name: str(layout.within_layer(name)))  # each kind across all depths
        rank, raised = _ranks_for(budget, {name: per_rank[name] for name in by_kind})

    def alpha(own_rank: int) -> float:
        """An adapter's step grows with its alpha, so a control must not gain any with its higher rank."""
        if match and match.alpha:
            return match.alpha
        return recipe.lora_scale * (match.lora_rank if match and recipe.equal_steps else own_rank)

    return LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=_target_names(layout.model, per_rank),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layout.model.modules()),
        modules_to_save=[MIX_NAME] if checkpoint.is_differential else None,
        r=rank,
        lora_alpha=alpha(rank),
        rank_pattern=dict.fromkeys(raised, rank + 1),
        alpha_pattern=dict.fromkeys(raised, alpha(rank + 1)),
        lora_dropout=recipe.lora_dropout,
        revision=checkpoint.origin.commit,
    )


def _target_names(model: Any, chosen: Collection[str]) -> list[str] | str:
    """The last parts of the names, as is usual. If those would reach other modules too, a pattern of whole names."""
    short = {name.rpartition(".")[2] for name in chosen}
    if all(name in chosen for name, _ in model.named_modules() if name.rpartition(".")[2] in short):
        return sorted(short)
    return "|".join(map(re.escape, chosen))


def _ranks_for(budget: int, per_rank: dict[str, int]) -> tuple[int, list[str]]:
    """One rank for all, and the modules that get one more, so that the total comes closest to `budget`."""
    rank, left = divmod(budget, sum(per_rank.values()))
    if rank < 1:
        raise SettingsError(
            f"--match asks for {budget:,} parameters, and LoRA at rank 1 has {sum(per_rank.values()):,} already."
        )
    raised = []
    for name in per_rank:
        if left >= per_rank[name] / 2:
            raised.append(name)
            left -= per_rank[name]
    return rank, raised
