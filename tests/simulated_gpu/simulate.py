"""Gives the CPU build of PyTorch simulated GPUs. Call `plug_in` before importing Transformers or diffattn.

Tensors are really on `cuda:N`, and an op that mixes devices raises. Their memory is the host's, and each op runs the
CPU's kernel on it. `device.cpp` is the device, and this file answers the queries of `torch.cuda`.
"""

import ctypes
import hashlib
import logging
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from filelock import FileLock


class Card(NamedTuple):
    """What `torch.cuda.get_device_properties` gives."""

    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    memory_clock_rate: int
    memory_bus_width: int


PROFILES = {
    "H100": Card("NVIDIA H100 80GB HBM3", 9, 0, 81_079 << 20, 132, 2_619_000, 5120),
    "T4": Card("Tesla T4", 7, 5, 15_095 << 20, 40, 5_001_000, 256),
}


class Counts(NamedTuple):
    launches: int
    syncs: int


def counts(since=(0, 0)):
    """The kernel launches and the waits of the host so far, or since an earlier reading."""
    return Counts(_device().launch_count() - since[0], _device().sync_count() - since[1])


def can_simulate():
    return sys.platform == "linux" and not torch.backends.cuda.is_built() and bool(shutil.which("g++"))


@cache
def _device():
    """The library, which is built once for each version of its source and of PyTorch."""
    source, home = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = Path(sys.prefix) / f"simulated-gpu-{key}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            partial = library.with_suffix(".partial")
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{home / 'include'}", f"-L{home / 'lib'}"]
            subprocess.run(["g++", *flags, source, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
            partial.rename(library)
    device = ctypes.CDLL(str(library))
    device.launch_count.restype = device.sync_count.restype = ctypes.c_int64
    return device


def _new_storage(cls, *size, device=None, **options):
    """The CPU build cannot make a bare CUDA storage, which `deepcopy` and `torch.load` need."""
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *size, **options, **({} if device is None else {"device": device}))
    return torch.empty(size or 0, dtype=torch.uint8, device=device).untyped_storage()


def _answer_queries(card, count):
    constants = {
        "is_available": True,
        "device_count": count,
        "get_device_properties": card,
        "get_device_name": card.name,
        "get_device_capability": (card.major, card.minor),
        "mem_get_info": (card.total_memory, card.total_memory),
        "is_current_stream_capturing": False,
    }
    constants |= {f"{peak}memory_{kind}": 0 for peak in ("", "max_") for kind in ("allocated", "reserved")}
    constants |= dict.fromkeys(["empty_cache", "reset_peak_memory_stats", "manual_seed", "manual_seed_all"])
    answers = {name: lambda *_, value=value, **__: value for name, value in constants.items()}
    answers |= {
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card.major >= 8,
        "current_device": torch.accelerator.current_device_index,
        "set_device": torch.accelerator.set_device_index,
        "_exchange_device": torch._C._accelerator_exchangeDevice,
        "_maybe_exchange_device": torch._C._accelerator_maybeExchangeDevice,
        "current_stream": torch.accelerator.current_stream,
        "synchronize": torch.accelerator.synchronize,
        "get_rng_state": lambda device="cuda": torch.get_rng_state(),  # the cards draw from the CPU's generator
        "set_rng_state": lambda state, device="cuda": torch.set_rng_state(state),
    }
    for module in (torch.cuda, torch.cuda.random):
        vars(module).update(answers)
    torch.cuda._initialized = True
    torch.version.cuda = "12.8"
    torch.UntypedStorage.__new__ = _new_storage


def plug_in(cards):
    """`cards` is a name, and perhaps a count, as in `T4x2`."""
    name, _, count = cards.partition("x")
    _device().plug_in(int(count or 1))
    _answer_queries(PROFILES[name], int(count or 1))
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # `torch.compile` would write kernels for a real card
    # Without its CUDA backend, bitsandbytes computes with the kernels that it has in plain PyTorch.
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("ops")
    logging.getLogger("bitsandbytes.cextension").disabled = True
