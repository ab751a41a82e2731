"""Brings in the `paper` variant's norm: calibrates its weights, then raises its share of each head to one."""

import math
from itertools import islice
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import TrainerCallback

from diffattn.finetuning.objective import final_states
from diffattn.modeling_diff.diff_mix import PaperMix

CALIBRATION_TOKENS = 4096


class NormRamp(TrainerCallback):
    def __init__(self, trainer: Any, mixes: list[PaperMix], ramp_steps: float) -> None:
        self.trainer = trainer
        self.mixes = mixes
        self.ramp_steps = max(1, math.ceil(ramp_steps))

    def on_train_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        if state.global_step == 0:
            self._calibrate()

    def on_step_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        for mix in self.mixes:
            mix.norm_blend.fill_(min(1.0, (state.global_step + 1) / self.ramp_steps))

    @torch.no_grad()
    def _calibrate(self) -> None:
        """Per channel, the weight with which the normalised head comes closest to the exact one, by least squares.

        Every rank runs the same sequences, and so finds the same weights.
        """
        sums: dict[PaperMix, Any] = dict.fromkeys(self.mixes, 0)

        def collect(mix: Any, args: tuple[Tensor, Tensor, Tensor], exact: Tensor) -> None:
            normalized = mix.normalized(*args[1:]).float()
            sums[mix] += torch.stack([normalized * exact, normalized * normalized]).sum((1, 2)).flatten(1)

        hooks = [mix.register_forward_hook(collect) for mix in self.mixes]
        schedule = self.trainer.train_dataset
        self.trainer.model.eval()
        enough = int(schedule.lengths.cumsum().searchsorted(CALIBRATION_TOKENS)) + 1
        for sequence in islice(schedule.sequences(), enough):
            batch = self.trainer.data_collator([sequence])
            final_states(self.trainer.model, send_to_device(batch, self.trainer.args.device))
        for hook in hooks:
            hook.remove()
        for mix, (products, squares) in sums.items():
            weight = mix.norm_weight
            fitted = products / squares.clamp(min=1e-12)
            if isinstance(weight, DTensor):
                fitted = distribute_tensor(fitted, weight.device_mesh, weight.placements)
            weight.copy_(fitted)
