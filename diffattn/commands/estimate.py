"""What a plan would take on the GPUs of `--card`. No GPU has checked these figures."""

import math
from functools import cached_property

from diffattn.commands.costs import costs_of
from diffattn.data.encoding import Encoder
from diffattn.devices.cards import Card, Estimate
from diffattn.devices.hardware import Hardware
from diffattn.evaluation.results import Cost
from diffattn.inference.batches import ON_GPU, USABLE, Shape, bytes_for
from diffattn.inference.replies import ANSWER_TOKENS
from diffattn.planning.resolved import Resolved
from diffattn.runs.plan import Arm
from diffattn.weights.inference import fits_one_device, scores_in_4_bits, scoring_dtype, weight_bytes
from diffattn.weights.tensors import total_bytes

_OF_PEAK = 0.4
_SECONDS_A_LAYER = 0.001  # the least for one token of a batch of replies, which is the time of its launches
_LOADED_A_SECOND = 1e9  # bytes


def estimate_of(resolved: Resolved, card: Card | None) -> Estimate | None:
    """It must be called while planning for the card."""
    if card is None:
        return None
    plan, costs, hardware = resolved.plan, costs_of(resolved), Hardware.detect()
    pace = _OF_PEAK * card.teraflops * 1e12
    flops = [
        arm.trained.runs * (costs[arm.name].tokens or 0) * costs[arm.name].flops_per_token for arm in plan.trained_arms
    ]
    scorings = [_Scoring(resolved, arm, costs[arm.name], card) for arm in plan.trained_arms]
    seconds = sum(one.of_arm for one in scorings) + (0 if plan.trained_arms[0].size else scorings[0].of_one_model)
    starts = {arm.start: total_bytes(resolved.models[arm.name][0].tensors) for arm in plan.arms if arm.start}
    launch = "one process" if card.count == 1 else f"the {'fsdp2' if hardware.sharding else 'ddp'} preset"
    assumptions = [
        f"{launch}, in {plan.trained_arms[0].trained.recipe.precision}",
        f"{_OF_PEAK:.0%} of the card's peak of {card.teraflops:,.0f} TFLOPs, which a small model does not reach",
        f"models that load at {_LOADED_A_SECOND / 1e9:g} GB a second, and replies of {ANSWER_TOKENS} tokens",
        "no time to download, prepare the data, convert or merge",
    ]
    return Estimate(
        card=str(card),
        training_memory=max(cost.memory for cost in costs.values()),
        scoring_memory=round(max(one.weights for one in scorings)),
        memory=hardware.memory,
        disk=sum(arm.trained.runs * costs[arm.name].disk for arm in plan.trained_arms) + sum(starts.values()),
        training_gpu_hours=sum(flops) / pace / 3600 if all(flops) else None,
        scoring_gpu_hours=card.count * seconds / 3600 if resolved.data else None,
        gpus=card.count,
        assumptions=assumptions,
    )


class _Scoring:
    """In seconds, during which all the GPUs are held."""

    def __init__(self, resolved: Resolved, arm: Arm, cost: Cost, card: Card) -> None:
        self._resolved, self._arm, self._cost, self._card = resolved, arm, cost, card
        self._model = model = resolved.models[arm.name][0]
        scoring, dtype = resolved.plan.scoring, scoring_dtype([model])
        four_bit = scoring.load_in_4bit if scoring else scores_in_4_bits(model, arm.trained.recipe)
        self.weights = weight_bytes(model, dtype, four_bit)
        self._ranks = card.count if fits_one_device(model, dtype, four_bit) else 1
        self._free = card.gigabytes * 1e9 * card.count / self._ranks - self.weights
        self._loading = weight_bytes(model, dtype) / _LOADED_A_SECOND

    @property
    def of_arm(self) -> float:
        """Each run's held-out loss, and the tasks for each seed, with the second map off, and for a collapse."""
        training, scoring = self._arm.trained, self._resolved.plan.scoring
        forms = 2 * bool(scoring and scoring.ablation and self._model.is_differential)
        return training.runs * self._held_out + (len(training.seeds) + forms) * self._tasks

    @property
    def of_one_model(self) -> float:
        return self._held_out + self._tasks

    @cached_property
    def _held_out(self) -> float:
        return self._loading + self._reading(sum(len(one.ids) for one in self._resolved.held_out.examples()))

    @cached_property
    def _tasks(self) -> float:
        """A model is loaded for the verdict, and again for the diagnostics."""
        suite = self._resolved.suite
        if suite is None:
            return 0
        lengths = [size for task in suite.tasks if task.writes for size in task.sizes(Encoder(self._model.tokenizer))]
        return 2 * self._loading + self._reading(suite.tokens) + self._writing(lengths)

    def _reading(self, tokens: int) -> float:
        return tokens * self._cost.flops_per_token / 3 / (_OF_PEAK * self._card.teraflops * 1e12) / self._ranks

    def _writing(self, lengths: list[int]) -> float:
        """Each token of a batch reads all the weights and all its cache."""
        caches = sum(bytes_for(Shape(1, length), self._model.config, 2) for length in lengths) / self._ranks
        by_rows = len(lengths) / self._ranks / ON_GPU.rows
        batches = math.ceil(max(by_rows, caches / max(USABLE * self._free, 1e9)))
        launching = batches * self._model.text_config.num_hidden_layers * _SECONDS_A_LAYER
        return ANSWER_TOKENS * max(launching, (batches * self.weights + caches) / self._card.terabytes_a_second / 1e12)
