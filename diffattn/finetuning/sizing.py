"""The parameters and the disk space of a run, worked out before any weight is loaded."""

from diffattn.core.compat import unsharded
from diffattn.devices.hardware import Hardware
from diffattn.finetuning.token_rows import tables_of
from diffattn.finetuning.trainable import count_lora, make_trainable
from diffattn.runs.plan import Match
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe
from diffattn.weights.skeleton import build_skeleton


def parameter_sizes(checkpoint: Checkpoint) -> dict[str, int]:
    layout = checkpoint.layout
    return {n: p.numel() for n, p in layout.model.named_parameters() if not (layout.tied and n == layout.head)}


def count_trained(checkpoint: Checkpoint, recipe: Recipe, match: Match | None = None) -> int:
    rows = len(recipe.token_rows or ()) * len(tables_of(checkpoint)) * checkpoint.text_config.hidden_size
    if recipe.method.is_lora:
        return rows + count_lora(checkpoint, recipe, match)
    with unsharded():
        model = make_trainable(build_skeleton(checkpoint.config), checkpoint, recipe, match)
    tied = checkpoint.layout.head if checkpoint.layout.tied else None  # a skeleton keeps it apart
    return rows + sum(p.numel() for name, p in model.named_parameters() if p.requires_grad and name != tied)


def checkpoint_bytes(checkpoint: Checkpoint, recipe: Recipe, hardware: Hardware, match: Match | None = None) -> int:
    """A checkpoint holds each trained weight and Adam's two moments, in fp32.

    FSDP and DeepSpeed add their own copy of the weights, which has the frozen ones too unless the recipe is LoRA.
    DeepSpeed keeps two such copies, besides its fp32 masters.
    """
    trained = count_trained(checkpoint, recipe, match)
    size = recipe.dtype.itemsize
    frozen = 0 if recipe.method.is_lora else sum(p.numel() for p in checkpoint.layout.model.parameters()) - trained
    added = {None: 0, "FSDP": 4 * trained + size * frozen, "DeepSpeed": (4 + size) * trained + 2 * size * frozen}
    return 12 * trained + added[hardware.sharding]


def disk_needed(checkpoint: Checkpoint, recipe: Recipe, hardware: Hardware, match: Match | None = None) -> int:
    """The most bytes that a run needs: for the merged model, the kept checkpoints and the one being written."""
    merged = sum(t.nbytes * max(1, recipe.dtype.itemsize // t.dtype.itemsize) for t in checkpoint.tensors.values())
    return merged + (recipe.keep_checkpoints + 1) * checkpoint_bytes(checkpoint, recipe, hardware, match)


def flops_per_token(model: Checkpoint, length: float) -> float:
    """Of the matrix products, forward and back, in examples of `length` tokens. LoRA saves what recomputing adds."""
    layout = model.layout
    products = 0.0
    for name, parameter in layout.model.named_parameters():
        if layout.experts in name and parameter.ndim == 3:
            products += parameter[0].numel() * getattr(model.text_config, "num_experts_per_tok", 1)
        elif parameter.ndim > 1 and layout.within_layer(name):
            products += parameter.numel()
    products += layout.model.get_output_embeddings().weight.numel()
    for layer in layout.attending:
        heads = layout.heads(layer)
        maps = layout.maps_per_head(layer)
        values = 2 * heads.value_size if model.is_diffllama else heads.value_size
        products += maps * heads.count * (heads.size + values) * length / 2
    return 6 * products
