"""A model that was trained in 4 bits, for scoring where it does not fit in 16."""

from dataclasses import dataclass
from typing import Any

from diffattn.weights.location import ADAPTER_FOLDER
from diffattn.weights.model import Checkpoint


@dataclass(kw_only=True)
class AsTrained(Checkpoint):
    """In 4 bits it is its start with its adapter beside it.

    To quantize the merged weights would round much of the training away, and a projection and its twin differently.
    """

    start: Checkpoint

    def from_pretrained(self, four_bit: bool = False, **options: Any) -> Any:
        if not four_bit:
            return super().from_pretrained(**options)
        from peft import PeftModel  # slow to import

        start = self.start.from_pretrained(four_bit, **options)
        return PeftModel.from_pretrained(start, self.location.folder / ADAPTER_FOLDER).get_base_model().eval()


def as_trained(tuned: Checkpoint, start: Checkpoint) -> Checkpoint:
    if not (tuned.last_finetune or {}).get("recipe", {}).get("load_in_4bit"):
        return tuned
    return AsTrained(tuned.location, tuned.raw_config, tuned.config, start=start)
