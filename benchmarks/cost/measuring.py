"""Interleaved timings, and peak memory."""

import gc
import os
import platform
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces every start and stop
T = TypeVar("T")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return (
        f"{torch.cpu.get_capabilities().get('cpu_name') or platform.machine()} CPU, {torch.get_num_threads()} threads"
    )


def seconds_of(run: Callable[[], Any], device: torch.device) -> float:
    wait = getattr(torch, device.type).synchronize
    wait()
    started = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - started


def with_peak(action: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """Its result, and the most bytes that PyTorch held during it, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return action(), torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        result = action()
    events = sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return result, max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def resident_peak(action: Callable[[], Any]) -> int:
    """The most bytes of main memory that the process held during it, above what it held before. Only on Linux."""

    def resident(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition(field)[2].split()[0])

    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = resident("VmRSS:")
    action()
    return resident("VmHWM:") - before


def interleaved(runs: dict[str, Callable[[], Any]], rounds: int, device: torch.device) -> dict[str, list[float]]:
    """Every other round goes backwards, so that a drift in the machine's speed favours no arm."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    gc.collect()
    gc.disable()
    try:
        for number in range(rounds):
            for name in reversed(runs) if number % 2 else runs:
                seconds[name].append(seconds_of(runs[name], device))
    finally:
        gc.enable()
    return seconds
