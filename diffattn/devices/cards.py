"""The GPUs that a dry run can plan for. Their figures are from NVIDIA's data sheets, without sparsity."""

import re
from dataclasses import dataclass, replace

from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError


@dataclass(frozen=True)
class Card:
    name: str
    gigabytes: float  # that CUDA can use
    teraflops: float  # in 16 bits
    terabytes_a_second: float
    bf16: bool = True
    count: int = 1

    def __str__(self) -> str:
        return f"{self.count} × {self.name}"

    @property
    def hardware(self) -> Hardware:
        return Hardware("cuda", self.name, int(self.gigabytes * 1e9), self.bf16, self.count)


@dataclass(frozen=True)
class Estimate:
    """What a plan would take on some cards."""

    card: str
    training_memory: int  # bytes on each GPU, for the arm that needs most
    scoring_memory: int  # for the weights. Batches are sized to what is left.
    memory: int  # that each GPU has
    disk: int
    training_gpu_hours: float | None  # unknown for a pretraining of one pass, whose dry run reads no data
    scoring_gpu_hours: float | None
    gpus: int
    assumptions: list[str]


_CARDS = [
    Card("T4", 15.6, 65, 0.32, bf16=False),
    Card("V100", 16.9, 125, 0.9, bf16=False),
    Card("L4", 23.6, 121, 0.3),
    Card("A10", 23.7, 125, 0.6),
    Card("RTX4090", 25.3, 165, 1.0),
    Card("L40S", 47.7, 362, 0.86),
    Card("A100-40G", 42.4, 312, 1.56),
    Card("A100-80G", 85.0, 312, 2.04),
    Card("H100", 85.0, 989, 3.35),
    Card("H200", 150.0, 989, 4.8),
    Card("B200", 191.0, 2250, 8.0),
]


def read_card(given: str | None, dry_run: bool) -> Card | None:
    if given is None:
        return None
    if not dry_run:
        raise SettingsError("--card only plans for another machine. Add --dry-run, or leave it out.")
    for card in _CARDS:
        if found := re.fullmatch(
            rf"{card.name}B?(?:[x×]([1-9]\d{{0,3}}))?", str(given).replace(" ", ""), re.IGNORECASE
        ):
            return replace(card, count=int(found[1] or 1))
    names = ", ".join(card.name for card in _CARDS)
    raise SettingsError(f"--card takes one of {names}, and perhaps a count, as in H100x8; not {given!r}.")
