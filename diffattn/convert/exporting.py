"""Exports a differential model for programs that know nothing of diffattn."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from diffattn.checkpoint.model import Checkpoint, config_from_dict, open_checkpoint
from diffattn.checkpoint.output import Output
from diffattn.checkpoint.tensors import dtype_name, total_bytes
from diffattn.convert.engines import engine_warnings, respell
from diffattn.convert.folding import Fold, fold_to_diffllama, fold_to_stock
from diffattn.convert.inspection import Summary, summarize
from diffattn.convert.streaming import Trace, run_streamed
from diffattn.convert.verification import probe_inputs, require_same, require_same_tokens
from diffattn.errors import CheckpointError, SettingsError, VerificationError
from diffattn.hub_configs.folder import new_record, write_model
from diffattn.hub_configs.upload import finish_push, prepare_push

_FOLDS = {"stock": fold_to_stock, "diffllama": fold_to_diffllama}
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Rounding matters when the fold multiplies it by this much, and it moves the predictions by more than this in nats.
_ROUNDING_FACTOR, _ROUNDING_NATS = 4.0, 0.01


@dataclass(frozen=True)
class ExportResult:
    output: Path
    before: Summary
    after: Summary
    logit_difference: float  # the largest, in fp32 and before the folded weights are rounded
    # Mean KL divergence from the model in fp32, when run in the export's dtype. None for an fp32 export.
    rounding_before: float | None
    rounding_after: float | None
    warnings: list[str]
    commit_url: str | None


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    to: str,
    dtype: str | None = None,
    revision: str | None = None,
    push_to_hub: str | None = None,
    private: bool = False,
    overwrite: bool = False,
) -> ExportResult:
    """Write a converted model as a plain Transformers model with twice the query heads, and verify it.

    Args:
        model: A Hub id or a folder.
        output: The folder to write.
        to: `"stock"` for the source's family (`split` and `shared`), or `"diffllama"` (`paper`).
        dtype: `"float32"`, `"bfloat16"` or `"float16"`. The model's own by default.
        revision: A branch, tag or commit of a Hub repo.
        push_to_hub: Upload the result to this repo, written as `owner/name` or `owner/name@branch`.
        private: Create that repo private.
        overwrite: Replace an earlier output of diffattn.
    """
    if to not in _FOLDS:
        raise SettingsError(f"--to must be {' or '.join(_FOLDS)}, not {to!r}.")
    if dtype is not None and dtype not in _DTYPES:
        raise SettingsError(f"--dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    checkpoint = open_checkpoint(model, revision)
    if not checkpoint.is_differential:
        raise CheckpointError(f"{checkpoint.name} is a plain {checkpoint.family} model already, and needs no export.")
    target = Output.at(output)
    target.check(overwrite, [checkpoint.location.folder])

    fold = respell(_FOLDS[to](checkpoint), checkpoint.config)
    stored = _DTYPES[dtype] if dtype else checkpoint.dtype
    spellings = [key for key in ("dtype", "torch_dtype") if key in fold.raw_config] or ["dtype"]
    raw_config = fold.raw_config | dict.fromkeys(spellings, dtype_name(stored))
    config = _accepted_config(raw_config)
    tensors = {name: tensor.to(stored) for name, tensor in (fold.tensors | fold.scaled).items()}

    record = new_record(checkpoint, "export", {"model_type": config.model_type})
    destination = prepare_push(push_to_hub, private, checkpoint)
    with target.locked():
        target.check(overwrite)
        target.require_space(total_bytes(tensors))
        with target.staged(record) as folder:
            write_model(folder, checkpoint, raw_config, tensors, record)
            difference, rounding = _verify(checkpoint, fold, open_checkpoint(folder, any_family=True))

    warnings = engine_warnings(config)
    if rounding and rounding[1] > max(_ROUNDING_FACTOR * rounding[0], _ROUNDING_NATS):
        warnings.append(
            f"The fold subtracts after rounding, which costs accuracy as λ nears 1: in {config.dtype} it is "
            f"{rounding[1]:.3f} nats a token from the exact result, against {rounding[0]:.3f} before. "
            "Export with --dtype float16 or float32, and do not quantize o_proj."
        )
    before = summarize(checkpoint.config, checkpoint.tensors, checkpoint.dtype)
    after = summarize(config, tensors, stored)
    rounding_before, rounding_after = rounding or (None, None)
    url = finish_push(target.path, destination)
    return ExportResult(target.path, before, after, difference, rounding_before, rounding_after, warnings, url)


def _accepted_config(raw_config: dict[str, Any]) -> Any:
    try:
        return config_from_dict(raw_config)
    except Exception as error:  # huggingface_hub's validation errors derive from Exception alone
        raise CheckpointError(
            f"This model cannot be exported: the {raw_config['model_type']} config rejects "
            f"{raw_config['num_attention_heads']} heads of size {raw_config['head_dim']}. {error.__cause__ or error}"
        ) from error


def _verify(model: Checkpoint, fold: Fold, written: Checkpoint) -> tuple[float, tuple[float, float] | None]:
    """First that the fold is exact, then how much rounding it suffers."""
    require_same_tokens(model, written)
    inputs = probe_inputs(model)
    exact = run_streamed(model.config, model.tensors, inputs)
    # Rounding would hide a fault in the fold, so the tensors that were rounded on writing are taken unrounded.
    rounded = {
        name: tensor
        for name, tensor in (fold.tensors | fold.scaled).items()
        if torch.promote_types(tensor.dtype, written.dtype) != written.dtype
    }
    difference = require_same(exact, run_streamed(written.config, written.tensors | rounded, inputs))
    if written.dtype.itemsize >= 4:
        return difference, None
    before, after = (run_streamed(c.config, c.tensors, inputs, written.dtype) for c in (model, written))
    if not after.logits.isfinite().all():
        raise VerificationError(f"The export overflows in {written.dtype}. Pass --dtype bfloat16 or float32.")
    return difference, (_divergence(exact, before), _divergence(exact, after))


def _divergence(exact: Trace, found: Trace) -> float:
    p, q = exact.logits.log_softmax(-1), found.logits.log_softmax(-1)
    return torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item()
