"""Serves an adapter's λ and gain through vLLM's LoRA, which knows only low-rank matrices.

Each layer's mix gets a projection whose own weights are zero, and whose input is constant. An adapter's values are
written as a LoRA of rank one on it. So vLLM hands each token those of its own request, and zeros without an adapter.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from diffattn.modeling_diff.diff_adapters import refuse_if_for_the_source
from diffattn.modeling_diff.diff_mix import MIX_NAME, TWIN_NAME, GainMix, subtract
from diffattn.weights.location import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS

PROJECTION = "of_request"
INPUTS = 16  # the fewest that vLLM's kernels take
OUTPUTS = 3  # for each head: a one, g, and the gain minus one
_CURE = "Serve the merged model, which `finetune` wrote around its adapter."


class MixByRequest(GainMix):
    of_request: Any

    def combine(self, x: Tensor, o1: Tensor, o2: Tensor) -> Tensor:
        given = self.of_request(x.new_ones(*x.shape[:-1], INPUTS)).view(*o1.shape[:-1], OUTPUTS)
        has_adapter, g, excess = given.split(1, dim=-1)
        head = subtract(o1, o2, torch.where(has_adapter > 0, g, self.g[:, None]))
        return head.addcmul_(head, torch.where(has_adapter > 0, excess, self.gain[:, None] - 1).to(head.dtype))


def as_plain_lora(adapter: Path, folder: Path) -> Path:
    """The adapter in the form that vLLM reads: itself, or a copy in `folder`."""
    if not (adapter / ADAPTER_WEIGHTS).is_file():
        return adapter
    settings = json.loads((adapter / ADAPTER_CONFIG_FILE).read_text("utf-8"))
    tensors = load_file(adapter / ADAPTER_WEIGHTS)
    if not any(f".{TWIN_NAME}." in name for name in tensors):
        refuse_if_for_the_source(settings.get("base_model_name_or_path"))
    if settings.get("trainable_token_indices"):
        raise ValueError(f"This adapter also trained the row of a token, which vLLM's LoRA cannot hold. {_CURE}")
    mixes = {name.partition(f".{MIX_NAME}.")[0] + f".{MIX_NAME}" for name in tensors if f".{MIX_NAME}." in name}
    if not mixes:
        return adapter
    for mix in mixes:
        if f"{mix}.gain" not in tensors:
            raise ValueError(f"Only an adapter of split, shared or grouped can bring its own λ. {_CURE}")
        g, gain = (tensors.pop(f"{mix}.{name}").float() for name in ("g", "gain"))
        tensors[f"{mix}.{PROJECTION}.lora_A.weight"] = torch.eye(1, INPUTS)
        tensors[f"{mix}.{PROJECTION}.lora_B.weight"] = torch.stack([torch.ones_like(g), g, gain - 1], 1).view(-1, 1)
    settings["modules_to_save"] = [name for name in settings.get("modules_to_save") or () if name != MIX_NAME] or None
    for pattern in ("rank_pattern", "alpha_pattern"):
        settings[pattern] = (settings.get(pattern) or {}) | {PROJECTION: 1}
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG_FILE).write_text(json.dumps(settings), "utf-8")
    return folder
