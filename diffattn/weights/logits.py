"""What a model does to the output of its head, such as a scale or a soft cap.

The model's own `forward` does it, with stand-ins for the layers and the head, so no family's rule is written again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffattn.core.families import Layout
from diffattn.weights.skeleton import build_skeleton

_RULES: dict[str, Callable[[Tensor], Tensor]] = {}


class _NoLayers(dict):
    """The output of a backbone, with nothing in it but the last hidden state."""

    def __getattr__(self, name: str) -> Any:
        return self.get(name)

    def __missing__(self, key: int | str) -> Any:
        return self["last_hidden_state"] if key == 0 else None


def finish_logits(config: Any, logits: Tensor) -> Tensor:
    """`logits` are [tokens, vocabulary]."""
    key = config.to_json_string(use_diff=False)
    if key not in _RULES:
        _RULES[key] = _rule_of(config)
    return _RULES[key](logits)


def _rule_of(config: Any) -> Callable[[Tensor], Tensor]:
    model = build_skeleton(config)
    layout = Layout(model)
    hidden = torch.zeros(1, 1, model.get_input_embeddings().weight.shape[1])
    given: list[Tensor] = []
    for name, module in model.named_modules():
        if layout.stack.startswith(name + ".") and not layout.head.startswith(name + "."):
            module.forward = lambda *_, **__: _NoLayers(last_hidden_state=hidden)
    model.get_output_embeddings().forward = lambda _: given.pop()[None]

    def rule(logits: Tensor) -> Tensor:
        given.append(logits.clone())  # some families scale them in place
        return model(inputs_embeds=hidden, return_dict=True).logits[0]

    return rule if not torch.equal(rule(probe := torch.linspace(-99, 99, 8)[None]), probe) else lambda logits: logits
