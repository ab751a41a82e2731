"""Checks that two checkpoints compute the same thing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from diffattn.core.families import is_listed
from diffattn.errors import CheckpointError, DiffAttnError, VerificationError
from diffattn.weights.model import Checkpoint
from diffattn.weights.streaming import Trace

# In fp32, relative to the largest value compared. In an export of SmolLM2, another order of summation moves a layer's
# output at the last token by 1e-6, and the logits of a few ill-conditioned tokens by 5e-5.
LAYER_TOLERANCE = 1e-4
LOGIT_TOLERANCE = 1e-3
_PROBE_TOKENS = 96
_PROBE_TEXT = (
    "The keeper of the lighthouse counted 1,024 steps on her way up, and wrote the number in her log. "
    "Next morning a visitor asked how many steps there were, and she answered without looking.\n\n"
    "def mean(xs):\n\treturn sum(xs) / len(xs)   # 3.14159\n  Café, naïve, 東京は晴れです。 안녕 🙂 "
)


def probe_inputs(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The tokens to verify on: real text, if there is a tokenizer. Half stand at the context's end, to test RoPE."""
    config = checkpoint.text_config
    context = checkpoint.context
    if checkpoint.tokenizer is not None:
        ids = torch.tensor(checkpoint.tokenizer(_PROBE_TEXT).input_ids, dtype=torch.long) % config.vocab_size
    if checkpoint.tokenizer is None or len(ids) < 2:
        ids = torch.randint(config.vocab_size, (_PROBE_TOKENS,), generator=torch.Generator().manual_seed(0))
    ids = ids[: min(_PROBE_TOKENS, context)]
    positions = torch.arange(len(ids))
    positions[len(ids) // 2 :] += context - len(ids)
    # Without a mask, a jump in the positions would be taken for the start of another document.
    return {"input_ids": ids[None], "position_ids": positions[None], "attention_mask": torch.ones_like(ids)[None]}


def require_same(expected: Trace, found: Trace) -> float:
    """Return the largest difference between the logits, or raise an error if it is more than rounding."""
    if not expected.logits.isfinite().all():
        raise VerificationError("The input model's own logits are not finite, so its weights are damaged.")
    difference = (found.logits - expected.logits).abs().max().item()
    wrong = [i for i, state in enumerate(expected.layers) if not is_close(state, found.layers[i], LAYER_TOLERANCE)]
    if wrong or not is_close(expected.logits, found.logits, LOGIT_TOLERANCE):
        where = f"layer {wrong[0]}" if wrong else "the logits"
        raise VerificationError(
            f"The output differs from its input, first in {where} (logits by up to {difference:.3g}), "
            "so it was discarded. Please report this with the model's config."
        )
    return difference


@contextmanager
def refusing_a_misfit(config: Any, reason: str = "its attention does not take more queries") -> Iterator[None]:
    """Only running it shows whether a family that is not listed fits."""
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if is_listed(config) or isinstance(error, DiffAttnError):
            raise
        detail = " ".join(str(error).split())[:200]
        raise CheckpointError(f"The family {config.model_type} is not supported, because {reason}: {detail}") from error


def is_close(expected: torch.Tensor, found: torch.Tensor, tolerance: float) -> bool:
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())  # false for NaN too


def require_same_tokens(expected: Checkpoint, found: Checkpoint) -> None:
    if expected.tokenizer is not None and _tokens(expected.tokenizer) != _tokens(found.tokenizer):
        raise VerificationError(
            "The output's tokenizer gives other ids than the input's, so it was discarded. "
            "Please report this with the model's tokenizer_config.json."
        )


def _tokens(tokenizer: Any) -> list[Any]:
    ids = [tokenizer(text).input_ids for text in (_PROBE_TEXT, " a  b", "12345", "")]
    return [tokenizer.chat_template, ids]
