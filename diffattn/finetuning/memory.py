"""The peak memory of a run on each device, estimated from the model's shapes. `benchmarks/memory.py` measures it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from diffattn.devices.hardware import Hardware
from diffattn.finetuning.matching import Match
from diffattn.finetuning.objective import CHUNK_LOGITS
from diffattn.finetuning.recipe import Recipe
from diffattn.finetuning.sizing import count_trained, parameter_sizes
from diffattn.modeling_diff.diff_heads import features
from diffattn.runs.disk import format_bytes
from diffattn.weights.model import Checkpoint

_RUNTIME = 700_000_000  # Python and the libraries on a CPU, or the context and workspaces on a GPU
_NF4_BYTES = 0.52  # for a weight and its share of the scales
# What the allocator holds for each byte of activations. On a CPU, short-lived tensors leave holes in the heap, and LoRA
# makes many. Those two factors are from `benchmarks/memory.py` on SmolLM2-135M.
_SLACK, _CPU_SLACK, _CPU_LORA_SLACK = 1.1, 1.3, 2.1


@dataclass(frozen=True)
class Memory:
    weights: float
    training: float  # gradients and the optimizer's state
    activations: float

    @property
    def peak(self) -> int:
        return int(_RUNTIME + self.weights + self.training + self.activations)

    def describe(self, hardware: Hardware) -> str:
        return (
            f"The estimated peak memory is {format_bytes(self.peak)} of {format_bytes(hardware.memory)} on "
            f"{'each' if hardware.ranks > 1 else 'the'} {hardware.name}: {format_bytes(self.weights)} for weights, "
            f"{format_bytes(self.training)} for gradients and the optimizer, and {format_bytes(self.activations)} "
            "for activations."
        )


def estimate_memory(model: Checkpoint, recipe: Recipe, hardware: Hardware, match: Match | None = None) -> Memory:
    """`recipe` has its defaults filled in. Every sequence is taken to be of full length."""
    layout, size, sizes = model.layout, recipe.dtype.itemsize, parameter_sizes(model)
    trained, is_lora = count_trained(model, recipe, match), recipe.trains == "lora"
    quantized = {f"{name}.weight" for name in _linear_layers(layout.model) if layout.within_layer(name)}
    held = {name: n * (_NF4_BYTES if recipe.load_in_4bit and name in quantized else size) for name, n in sizes.items()}

    def share(stage: int) -> float:
        return 1 / hardware.ranks if hardware.stage >= stage else 1

    weights = (sum(held.values()) + trained * (4 if is_lora else 4 - size)) * share(3)
    if hardware.stage == 3:  # two layers and all that is outside the layers are whole at once
        in_layers = sum(n for name, n in held.items() if layout.within_layer(name))
        weights += sum(held.values()) - in_layers + 2 * in_layers / len(layout.layers)
    elif hardware.stage:  # DeepSpeed computes with 16-bit weights, and divides their fp32 masters
        weights += trained * (4 * share(1) - (4 - size))
    elif size == 2:  # autocast keeps a 16-bit copy of what is trained
        weights += 2 * trained
    if recipe.kl_weight and not is_lora:
        weights += sum(held.values())

    accumulates = recipe.batch_size > recipe.micro_batch_size * hardware.ranks
    stay_whole = hardware.sharding == "FSDP" and accumulates and not recipe.sync_each_batch
    buckets = hardware.ranks > 1 and not hardware.sharding  # DDP's copy of the gradients
    gradients = 4 * trained * (1 if stay_whole else share(2)) * (1 + buckets)
    slack = (_CPU_LORA_SLACK if is_lora else _CPU_SLACK) if hardware.on_cpu else _SLACK
    activations = _activations(model, recipe, slack)
    if not accumulates:  # the gradients then grow only as the activations go
        activations = max(activations - gradients, 0)
    return Memory(weights, gradients + 8 * trained * share(1), activations)


def _linear_layers(module: Any) -> dict[str, Any]:
    return {name: part for name, part in module.named_modules() if isinstance(part, torch.nn.Linear | Conv1D)}


def _activations(model: Checkpoint, recipe: Recipe, slack: float) -> float:
    layout, tokens = model.layout, recipe.seq_len * recipe.micro_batch_size
    vocabulary, width = layout.model.get_output_embeddings().weight.shape
    layers = [_saved_by_layer(model, layer, recipe) for layer in range(len(layout.layers))]
    kept = len(layers) * width * recipe.dtype.itemsize + max(layers) if recipe.gradient_checkpointing else sum(layers)
    # The logits of one chunk, their log-softmax, the gradient of each, and as many again for a teacher.
    loss = 16 * min(CHUNK_LOGITS, tokens * vocabulary) * (2 if recipe.kl_weight else 1)
    head_gradient = 8 * vocabulary * width if recipe.trains == "full" or recipe.token_rows else 0
    return slack * tokens * (kept + max(layers)) + loss + head_gradient


def _saved_by_layer(model: Checkpoint, layer: int, recipe: Recipe) -> float:
    """The bytes that a layer keeps of each token for the backward pass."""
    layout, config, size = model.layout, model.text_config, recipe.dtype.itemsize
    prefix, width = layout.layers[layer], config.hidden_size
    module = layout.model.get_submodule(prefix)
    shapes = {f"{prefix}.{name}": features(part) for name, part in _linear_layers(module).items()}
    inner = sum(outputs for name, (_, outputs) in shapes.items() if outputs != width and not layout.in_attention(name))
    for name, parameter in module.named_parameters():
        if layout.experts in f".{name}" and parameter.ndim == 3:  # each token passes through a few of the experts
            inner += math.prod(parameter.shape[1:]) / width * getattr(config, "num_experts_per_tok", 2)
    numbers = 1.5 * inner  # the MLP's gate before and after its activation, and the values that it gates
    if recipe.trains == "lora" and size == 2:  # each adapter casts its own copy of its input
        numbers += sum(inputs for inputs, _ in shapes.values())
    elif recipe.trains in ("lora", "full"):
        numbers += 3 * width + inner / 2
    else:
        numbers += 2 * width
    norms = (16 if recipe.trains == "full" else 8) * width  # which compute in fp32
    if layer not in layout.attending:
        return size * numbers + norms
    heads, maps = layout.heads(layer), 1 + (layer in layout.differential)
    queries, keys = heads.count * heads.size, heads.groups * heads.size
    numbers += maps * (2 * queries + 2 * keys) + 3 * queries * (maps - 1)  # Q, K, V and O of each map, and their mix
    scores = maps * heads.count * recipe.seq_len * (4 + 2 * size) * (recipe.attn_implementation == "eager")
    return size * numbers + norms + scores


def cures(recipe: Recipe, hardware: Hardware, model: Checkpoint) -> tuple[list[str], list[str]]:
    """What saves memory: the changes that leave the result as it is, and those that make it another run."""
    syncs_late = hardware.sharding == "FSDP" and not recipe.sync_each_batch
    harmless = {
        "lower --micro-batch-size": recipe.micro_batch_size > 1,
        "add --set gradient_checkpointing=true": not recipe.gradient_checkpointing,
        "add --set sync_each_batch=true": syncs_late,
    }
    others = {
        f"lower --seq-len (now {recipe.seq_len})": True,
        "use --recipe qlora": not recipe.load_in_4bit and can_quantize(model, hardware),
        "shard over more GPUs with the fsdp2 preset": not hardware.on_cpu,
    }
    return [cure for cure in harmless if harmless[cure]], [cure for cure in others if others[cure]]


def can_quantize(model: Checkpoint, hardware: Hardware) -> bool:
    """Whether 4 bits would work here, and save much. Transformers does not quantize experts."""
    return not (model.has_experts or (hardware.sharding == "DeepSpeed" and hardware.stage == 3))
