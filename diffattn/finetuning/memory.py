"""The peak memory of a run on each device, estimated from the model's shapes. `benchmarks/memory.py` measures it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from diffattn.devices.hardware import Hardware
from diffattn.finetuning.objective import CHUNK_LOGITS
from diffattn.finetuning.sizing import count_trained, parameter_sizes
from diffattn.modeling_diff.diff_heads import features
from diffattn.modeling_diff.diff_mix import is_added
from diffattn.runs.disk import format_bytes
from diffattn.runs.plan import Match
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe

_RUNTIME = 700_000_000  # Python and the libraries on a CPU, or the context and workspaces on a GPU
_NF4_BYTES = 0.52  # for a weight and its share of the scales
_SLACK = 1.1  # what the allocator holds for each byte of activations
# On a CPU, short-lived tensors leave holes in the heap, and LoRA makes many. Measured by `benchmarks/memory.py`.
_CPU_SLACK = 1.3
_CPU_LORA_SLACK = 2.1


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
    trained = count_trained(model, recipe, match)
    accumulates = recipe.batch_size > recipe.micro_batch_size * hardware.ranks
    stay_whole = hardware.sharding == "FSDP" and accumulates and not recipe.sync_each_batch
    gradients = 4 * trained * (1 if stay_whole else _share(hardware, stage=2))
    if hardware.ranks > 1 and not hardware.sharding:  # DDP keeps a copy in its buckets
        gradients *= 2
    optimizer = 8 * trained * _share(hardware, stage=1)
    activations = _activations(model, recipe, hardware)
    if not accumulates:  # the gradients then grow only as the activations go
        activations = max(activations - gradients, 0)
    if recipe.equal_steps and recipe.method.whole_attention:  # once they are gone, Q and K are copied
        twins = sum(count for name, count in parameter_sizes(model).items() if is_added(name))
        activations = max(activations, 8 * twins * _share(hardware, stage=1))
    return Memory(_weights(model, recipe, hardware, trained), gradients + optimizer, activations)


def _share(hardware: Hardware, stage: int) -> float:
    """What one device holds of the state that is divided from this ZeRO stage on."""
    return 1 / hardware.ranks if hardware.stage >= stage else 1


def _weights(model: Checkpoint, recipe: Recipe, hardware: Hardware, trained: int) -> float:
    layout = model.layout
    size = recipe.dtype.itemsize
    is_lora = recipe.method.is_lora
    quantized = {f"{name}.weight" for name in _linear_layers(layout.model) if layout.within_layer(name)}
    held = {
        name: count * (_NF4_BYTES if recipe.load_in_4bit and name in quantized else size)
        for name, count in parameter_sizes(model).items()
    }
    whole = sum(held.values())
    weights = (whole + trained * (4 if is_lora else 4 - size)) * _share(hardware, stage=3)
    if hardware.stage == 3:  # two layers and all that is outside the layers are whole at once
        in_layers = sum(n for name, n in held.items() if layout.within_layer(name))
        weights += whole - in_layers + 2 * in_layers / len(layout.layers)
    elif hardware.stage:  # DeepSpeed computes with 16-bit weights, and divides their fp32 masters
        weights += trained * (4 * _share(hardware, stage=1) - (4 - size))
    elif size == 2:  # autocast keeps a 16-bit copy of what is trained
        weights += 2 * trained
    if recipe.kl_weight and not is_lora:  # the teacher
        weights += whole
    return weights


def _linear_layers(module: Any) -> dict[str, Any]:
    return {name: part for name, part in module.named_modules() if isinstance(part, torch.nn.Linear | Conv1D)}


def _activations(model: Checkpoint, recipe: Recipe, hardware: Hardware) -> float:
    layout = model.layout
    tokens = recipe.seq_len * recipe.micro_batch_size
    slack = _SLACK
    if hardware.on_cpu:
        slack = _CPU_LORA_SLACK if recipe.method.is_lora else _CPU_SLACK
    vocabulary, width = layout.model.get_output_embeddings().weight.shape
    layers = [_saved_by_layer(model, layer, recipe, hardware) for layer in range(len(layout.layers))]
    kept = len(layers) * width * recipe.dtype.itemsize + max(layers) if recipe.gradient_checkpointing else sum(layers)
    # The logits of one chunk, their log-softmax, the gradient of each, and as many again for a teacher.
    loss = 16 * min(CHUNK_LOGITS, tokens * vocabulary) * (2 if recipe.kl_weight else 1)
    head_gradient = 8 * vocabulary * width if recipe.method.every_weight or recipe.token_rows else 0
    return slack * tokens * (kept + max(layers)) + loss + head_gradient


def _saved_by_layer(model: Checkpoint, layer: int, recipe: Recipe, hardware: Hardware) -> float:
    """The bytes that a layer keeps of each token for the backward pass."""
    layout = model.layout
    size = recipe.dtype.itemsize
    width = model.text_config.hidden_size
    prefix = layout.layers[layer]
    module = layout.model.get_submodule(prefix)
    shapes = {f"{prefix}.{name}": features(part) for name, part in _linear_layers(module).items()}
    inner = sum(outputs for name, (_, outputs) in shapes.items() if outputs != width and not layout.in_attention(name))
    for name, parameter in module.named_parameters():
        if layout.experts in f".{name}" and parameter.ndim == 3:  # each token passes through a few of the experts
            inner += math.prod(parameter.shape[1:]) / width * getattr(model.text_config, "num_experts_per_tok", 2)
    numbers = 1.5 * inner  # the MLP's gate before and after its activation, and the values that it gates
    if recipe.method.is_lora and size == 2:  # each adapter casts its own copy of its input
        numbers += sum(inputs for inputs, _ in shapes.values())
    elif recipe.method.is_lora or recipe.method.every_weight:
        numbers += 3 * width + inner / 2
    else:
        numbers += 2 * width
    norms = (16 if recipe.method.every_weight else 8) * width  # which compute in fp32
    if layer not in layout.attending:
        return size * numbers + norms
    heads = layout.heads(layer)
    maps = layout.maps_per_head(layer)
    queries = heads.count * heads.size
    keys = heads.groups * heads.size
    numbers += maps * (2 * queries + 2 * keys)  # Q, K, V and O of each map
    if layer in layout.differential:
        numbers += 3 * queries  # their mix
    keeps_scores = recipe.attn_implementation == "eager" or hardware.type == "mps"  # which has no fused backward pass
    scores = maps * heads.count * recipe.seq_len * (4 + 2 * size) if keeps_scores else 0
    return size * numbers + norms + scores


def cures(recipe: Recipe, hardware: Hardware, model: Checkpoint) -> tuple[list[str], list[str]]:
    """What saves memory: the changes that leave the result as it is, and those that make it another run."""
    harmless = []
    if recipe.micro_batch_size > 1:
        harmless.append("lower --micro-batch-size")
    if not recipe.gradient_checkpointing:
        harmless.append("add --set gradient_checkpointing=true")
    if hardware.sharding == "FSDP" and not recipe.sync_each_batch:
        harmless.append("add --set sync_each_batch=true")
    others = [f"lower --seq-len (now {recipe.seq_len})"]
    if not recipe.load_in_4bit and can_quantize(model, hardware):
        others.append("use --recipe qlora")
    if not hardware.on_cpu:
        others.append("shard over more GPUs with the fsdp2 preset")
    return harmless, others


def can_quantize(model: Checkpoint, hardware: Hardware) -> bool:
    """Whether 4 bits would work here, and save much. Transformers does not quantize experts."""
    return not (model.has_experts or (hardware.sharding == "DeepSpeed" and hardware.stage == 3))
