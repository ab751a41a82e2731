"""The devices and processes of a command, as the machine and the launcher give them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from accelerate.utils.deepspeed import HfDeepSpeedConfig

from diffattn.core.families import needs_fp16, overflows_fp16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    """One process's device, and how many such processes there are."""

    type: str  # as torch names it
    name: str
    memory: int
    bf16: bool  # an accelerator that computes in it natively
    ranks: int = 1
    sharding: str | None = None  # "FSDP" or "DeepSpeed", as the launcher asks
    stage: int = 0  # what is divided among the ranks, by ZeRO's numbers: 1 optimizer, 2 gradients too, 3 weights too

    @classmethod
    def detect(cls) -> "Hardware":
        if planned := _PLANNED.get():
            return planned
        ranks = int(os.environ.get("WORLD_SIZE", "1"))
        if _asked("FSDP"):
            return cls(*_device(), ranks, sharding="FSDP", stage=3)
        if _asked("DeepSpeed"):
            return cls(*_device(), ranks, sharding="DeepSpeed", stage=_zero_stage())
        return cls(*_device(), ranks)

    @property
    def on_cpu(self) -> bool:
        return self.type == "cpu"

    @property
    def has_flash(self) -> bool:
        """Flash kernels came with the same generation of GPUs as bf16."""
        return self.type == "cuda" and self.bf16

    def precision(self, config: Any) -> str:
        """The quickest precision that is safe for this model here."""
        if self.bf16 and (self.sharding or not needs_fp16(config)):  # Sharded fp16 has never been run.
            return "bf16"
        return "fp32" if self.on_cpu or overflows_fp16(config) else "fp16"


_PLANNED: ContextVar[Hardware | None] = ContextVar("hardware", default=None)


@contextmanager
def planning_for(hardware: Hardware | None) -> Iterator[None]:
    """Within the block, which must run no model, all decisions are made for this hardware."""
    token = _PLANNED.set(hardware)
    try:
        yield
    finally:
        _PLANNED.reset(token)


def _asked(name: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() in ("1", "true")


def _zero_stage() -> int:
    file = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if file != "none":
        return int(HfDeepSpeedConfig(file).get_value("zero_optimization.stage", 0))
    return int(os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2"))


def _device() -> tuple[str, str, int, bool]:
    found = None if _asked("cpu") or not torch.accelerator.is_available() else torch.accelerator.current_accelerator()
    if found is None:
        return "cpu", "CPU", psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), False
    if found.type == "mps":
        return "mps", "Apple GPU", torch.mps.recommended_max_memory(), torch.backends.mps.is_macos_or_newer(14, 0)
    module = torch.get_device_module(found)
    card = module.get_device_properties(int(os.environ.get("LOCAL_RANK", "0")) % module.device_count())
    return found.type, card.name, card.total_memory, module.is_bf16_supported(including_emulation=False)
