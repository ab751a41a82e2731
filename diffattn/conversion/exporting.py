"""Exports a differential model for programs that know nothing of diffattn."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from diffattn.conversion.engines import engine_warnings, for_engines
from diffattn.conversion.folding import Fold, fold_to_diffllama, fold_to_stock
from diffattn.conversion.inspection import Summary, summarize
from diffattn.conversion.verification import probe_inputs, require_same, require_same_tokens
from diffattn.core.interface import takes
from diffattn.errors import CheckpointError, SettingsError, VerificationError
from diffattn.hub_configs.model_folder import new_record, write_model
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.runs.output import Output
from diffattn.weights.computed import Computed
from diffattn.weights.model import Checkpoint, config_from_dict, with_dtype
from diffattn.weights.opening import open_model
from diffattn.weights.projections import load_mix
from diffattn.weights.streaming import Trace, run_streamed
from diffattn.weights.tensors import dtype_name, total_bytes
from diffattn_settings.commands import Export

logger = logging.getLogger(__name__)

_FOLDS = {"stock": fold_to_stock, "diffllama": fold_to_diffllama}
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Rounding matters when the fold multiplies it by this much, and it moves the predictions by more than this in nats.
_ROUNDING_FACTOR = 4.0
_ROUNDING_NATS = 0.01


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


@dataclass(frozen=True)
class ExportPlan:
    model: Checkpoint
    to: str
    exported: Checkpoint  # with its tensors yet to be computed from the model's files


@dataclass(frozen=True)
class Rounding:
    """The KL divergence from the exact result in 16 bits, before and after folding."""

    before: float
    after: float

    @property
    def is_costly(self) -> bool:
        return not math.isfinite(self.after) or self.after > max(_ROUNDING_FACTOR * self.before, _ROUNDING_NATS)


@takes(Export)
def export(options: Export) -> ExportResult:
    """Write a converted model as a plain Transformers model with more query heads, and verify it."""
    model = open_model(options.model, options.revision, options.base)
    plan = plan_export(model, options)
    output = Output.at(options.output, options.overwrite, model.folders)
    destination = prepare_push(options, model)
    rounding = _measure_rounding(plan)
    if rounding and rounding.is_costly and options.dtype is None:
        logger.info("Rounding the folded model to 16 bits would change its predictions, so it is written in float32.")
        plan = plan_export(model, replace(options, dtype="float32"))
        rounding = None
    if rounding and not math.isfinite(rounding.after):
        raise VerificationError(f"The export overflows in {options.dtype}. Pass --dtype bfloat16 or float32.")
    difference = _write(plan, output)
    return ExportResult(
        output=output.path,
        before=summarize(model),
        after=summarize(plan.exported),
        logit_difference=difference,
        rounding_before=rounding.before if rounding else None,
        rounding_after=rounding.after if rounding else None,
        warnings=_warnings(plan, rounding),
        commit_url=finish_push(output.path, destination),
    )


def plan_export(model: Checkpoint, options: Export) -> ExportPlan:
    if options.to not in _FOLDS:
        raise SettingsError(f"--to must be {' or '.join(_FOLDS)}, not {options.to!r}.")
    if options.dtype is not None and options.dtype not in _DTYPES:
        raise SettingsError(f"--dtype must be one of {', '.join(_DTYPES)}, not {options.dtype!r}.")
    if not model.is_differential:
        raise CheckpointError(f"{model.name} is a plain {model.family} model already, and needs no export.")
    fold = _fold(model, options.to)
    dtype = _DTYPES[options.dtype] if options.dtype else model.dtype
    raw_config = with_dtype(fold.raw_config, dtype)
    config = _accepted_config(raw_config)
    exported = Computed(model.location, raw_config, config, base=model, compute=lambda _: fold.tensors | fold.scaled)
    if options.dtype:
        tensors = exported.tensors_as_loaded(dtype)
    else:
        kept = {name: tensor.dtype for name, tensor in model.tensors.items()}
        tensors = fold.tensors | {name: tensor.to(kept.get(name, dtype)) for name, tensor in fold.scaled.items()}
    return ExportPlan(model, options.to, replace(exported, compute=lambda _: tensors))


def _fold(model: Checkpoint, to: str) -> Fold:
    return for_engines(_FOLDS[to](model), model)


def _write(plan: ExportPlan, output: Output) -> float:
    """Returns the largest difference between the logits."""
    exported = plan.exported
    record = new_record(plan.model, "export", {"model_type": exported.config.model_type})
    with output.locked(), output.writing(record, total_bytes(exported.tensors)) as folder:
        write_model(folder, plan.model, exported.raw_config, exported.tensors, record)
        return _verify(plan, open_model(folder, any_family=True))


def _warnings(plan: ExportPlan, rounding: Rounding | None) -> list[str]:
    warnings = engine_warnings(plan.exported.config)
    if plan.exported.dtype == torch.float32:
        warnings.append("vLLM rounds an fp32 model to 16 bits unless you serve it with `--dtype float32`.")
    if rounding and rounding.is_costly:
        warnings.append(_rounding_warning(plan.model, plan.exported.dtype, rounding.before, rounding.after))
    return warnings


def _rounding_warning(model: Checkpoint, dtype: torch.dtype, before: float, after: float) -> str:
    largest = max(
        load_mix(model.tensors, model.layout, layer).lam().max().item() for layer in model.layout.differential
    )
    factor = (1 + abs(largest)) / max(abs(1 - largest), 1e-3)
    wider = "float32" if dtype == torch.float16 else "float16 or float32"
    return (
        f"In {dtype_name(dtype)} the export is {after:.3f} nats a token from the exact result, against {before:.3f} "
        f"before. It subtracts heads after rounding them, and the largest λ, {largest:.2f}, multiplies that error by "
        f"about {factor:.0f}. Export with --dtype {wider}, and do not "
        "quantize the attention's output projection."
    )


def _accepted_config(raw_config: dict[str, Any]) -> Any:
    try:
        return config_from_dict(raw_config)
    except Exception as error:  # huggingface_hub's validation errors derive from Exception alone
        text = raw_config.get("text_config", raw_config)
        raise CheckpointError(
            f"This model cannot be exported: the {raw_config['model_type']} config rejects "
            f"{text['num_attention_heads']} heads of size {text['head_dim']}. {error.__cause__ or error}"
        ) from error


def _verify(plan: ExportPlan, written: Checkpoint) -> float:
    """Compare the weights that `from_pretrained` gives for the input and for the output, with fp32 arithmetic.

    Only the tensors that the fold multiplied are taken unrounded, since their rounding would hide a fault in it.
    """
    require_same_tokens(plan.model, written)
    model = Computed.of(plan.model, plan.model.raw_config, plan.model.tensors_as_loaded(written.dtype))
    tensors = written.tensors_as_loaded(written.dtype)
    for name, exact in _fold(model, plan.to).scaled.items():
        if tensors[name].dtype != exact.dtype:
            tensors[name] = exact
    inputs = probe_inputs(model)
    return require_same(
        run_streamed(model.config, model.tensors, inputs), run_streamed(written.config, tensors, inputs)
    )


def _measure_rounding(plan: ExportPlan) -> Rounding | None:
    model, exported = plan.model, plan.exported
    if exported.dtype.itemsize >= 4:
        return None
    # Not with the probe's jump in positions. The tokens after it are like no real text, and magnify any rounding.
    inputs = {"input_ids": probe_inputs(model)["input_ids"]}
    exact = run_streamed(model.config, model.tensors, inputs)
    before, after = (run_streamed(side.config, side.tensors, inputs, exported.dtype) for side in (model, exported))
    return Rounding(_divergence(exact, before), _divergence(exact, after))


def _divergence(exact: Trace, found: Trace) -> float:
    """A reward model's one score is taken as the log-odds against another answer."""
    sides = (torch.atleast_2d(trace.logits) for trace in (exact, found))
    p, q = (torch.nn.functional.pad(logits, (0, int(logits.shape[-1] == 1))).log_softmax(-1) for logits in sides)
    return torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item()
