"""The devices and processes of a run, as the machine and the launcher give them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from diffattn.checkpoint.loading import has_bf16
from diffattn.errors import DiffAttnError

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    on_cpu: bool
    bf16: bool
    ranks: int
    sharding: str | None  # "FSDP" or "DeepSpeed", as the launcher asks

    @classmethod
    def detect(cls) -> "Hardware":
        def asked(name: str) -> bool:
            return os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() in ("1", "true")

        on_cpu = asked("cpu") or not torch.accelerator.is_available()
        bf16 = not on_cpu and has_bf16()
        sharding = next((name for name in ("FSDP", "DeepSpeed") if asked(name)), None)
        return cls(on_cpu, bf16, int(os.environ.get("WORLD_SIZE", "1")), sharding)


def flash_attention() -> str | None:
    if is_flash_attn_3_available() and torch.cuda.get_device_capability()[0] == 9:
        return "flash_attention_3"
    return "flash_attention_2" if is_flash_attn_2_available() else None


def on_first_rank(work: Callable[[], T]) -> T:
    """Run `work` once. Every rank gets its result or its error, so none is left waiting."""
    outcome: list[Any] = [None, None]
    if PartialState().is_main_process:
        try:
            outcome[0] = work()
        except DiffAttnError as error:
            outcome[1] = error
    result, failure = broadcast_object_list(outcome) if PartialState().num_processes > 1 else outcome
    if failure is not None:
        raise failure
    return result
