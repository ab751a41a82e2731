"""What is timed, on one sequence, and the least work that each takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache, StaticCache
from transformers.models.diffllama.modeling_diffllama import DiffLlamaAttention

from diffattn.core.compat import CACHE_ARGUMENT
from diffattn.core.families import Layout
from diffattn.finetuning.objective import summed_loss
from diffattn.modeling_diff.diff_mix import MIX_NAME

DECODED = 4  # tokens in one timing


@dataclass(frozen=True)
class Work:
    run: Callable[[], Any]
    least: float  # FLOPs, or bytes read; only its ratio between two models is used
    cache_bytes: int = 0


def _linear_weights(module: Any) -> list[torch.Tensor]:
    return [part.weight for part in module.modules() if isinstance(part, torch.nn.Linear)]


def _flops(model: Any, length: int) -> tuple[int, int, int]:
    """For one token of a forward pass: in the layers' products, in causal attention, and in the head."""
    config = model.config
    head = model.get_output_embeddings().weight.numel()
    layout = Layout(model)
    twice = sum(isinstance(module, DiffLlamaAttention) for module in model.modules())
    heads = round((sum(map(layout.maps_per_head, layout.attending)) + twice) * config.num_attention_heads)
    products = 2 * (sum(weight.numel() for weight in _linear_weights(model)) - head)
    return products, 2 * heads * layout.heads(0).size * length, 2 * head


def _tokens(model: Any, length: int) -> torch.Tensor:
    ids = torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    return ids.to(model.device)


def prefill(model: Any, length: int) -> Work:
    ids = _tokens(model, length)
    products, attention, head = _flops(model, length)
    run = torch.no_grad()(lambda: model(ids, use_cache=True, logits_to_keep=1))
    return Work(run, (products + attention) * length + head)


@torch.no_grad()
def _fill(cache: Any, model: Any, length: int) -> int:
    """With noise, which is read as fast as a prompt's keys and values. Returns the bytes."""
    sample = DynamicCache()
    total = 0
    model(_tokens(model, 1), **{CACHE_ARGUMENT: sample})
    for index, layer in enumerate(sample.layers):
        pair = [t.new_empty(*t.shape[:2], length, t.shape[3]).normal_() for t in (layer.keys, layer.values)]
        total += sum(tensor.nbytes for tensor in cache.update(*pair, index))
    return total


def _decoding(model: Any, step: Any, cache: Any, length: int, rewind: Callable[[], Any]) -> Work:
    cache_bytes = _fill(cache, model, length - DECODED)
    token = _tokens(model, 1)
    positions = torch.arange(length - DECODED, length, device=model.device).view(-1, 1, 1)

    @torch.no_grad()
    def run() -> None:
        for position in positions:
            step(token, position_ids=position.clone(), use_cache=True, **{CACHE_ARGUMENT: cache})
        rewind()

    return Work(run, sum(weight.nbytes for weight in _linear_weights(model)) + cache_bytes, cache_bytes)


def decode(model: Any, length: int) -> Work:
    """The cache goes on growing from one timing to the next, as it does in `generate`."""
    return _decoding(model, model, DynamicCache(), length, lambda: None)


def compiled_decode(model: Any, length: int) -> Work:
    """As `generate` decodes with a static cache on a GPU."""
    cache = StaticCache(model.config, max_cache_len=length)
    step = torch.compile(model.forward, mode="reduce-overhead", fullgraph=True, dynamic=False)
    return _decoding(model, step, cache, length, lambda: [x.cumulative_length.sub_(DECODED) for x in cache.layers])


def train(model: Any, length: int) -> Work:
    """A step of the `lora` recipe without gradient checkpointing, every token supervised."""
    ids = _tokens(model, length)
    products, attention, head = _flops(model, length)
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(length, device=ids.device)[None]}
    mixes = [MIX_NAME] if hasattr(model.config, "diff_variant") else None
    model.enable_input_require_grads()  # the first of a few layers then works like any layer of a deep model
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", modules_to_save=mixes)).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6, fused=True)

    def run() -> None:
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
            loss = summed_loss(model, batch)
        (loss / length).backward()
        optimizer.step()
        optimizer.zero_grad()

    # Frozen weights need one product on the way back. Fused attention needs five to the forward pass's two.
    return Work(run, 2 * (products + head) + 3.5 * attention)


WORKLOADS = {"prefill": prefill, "decode": decode, "train": train, "compiled-decode": compiled_decode}
