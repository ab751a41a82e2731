"""Writes a differential model with plain attention in the layers that do not need two maps."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from diffattn.conversion.collapsing.calibration import (
    FEWEST_TOKENS,
    Calibration,
    Rows,
    calibration_corpus,
    default_tokens,
    fits_on_cpu,
)
from diffattn.conversion.collapsing.layers import Fitted
from diffattn.conversion.inspection import Summary, summarize
from diffattn.core.interface import takes
from diffattn.data.encoding import Example
from diffattn.data.forms import Reading
from diffattn.data.readers import as_source
from diffattn.errors import CheckpointError, SettingsError, VerificationError
from diffattn.hub_configs.model_folder import new_record, write_model
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.runs.disk import require_space
from diffattn.runs.output import Output
from diffattn.weights.computed import Computed
from diffattn.weights.loading import is_out_of_memory
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model
from diffattn.weights.tensors import total_bytes
from diffattn_settings.commands import Collapse

_CHOICES_AT_ONCE = 3


@dataclass(frozen=True)
class CollapseResult:
    output: Path
    before: Summary
    after: Summary
    kept: list[int]  # the layers that are still differential
    # Against the model as it was, on tokens that had no part in fitting or choosing.
    kl: float  # in nats a token
    agreement: float  # of the top tokens
    tokens: int
    error_by_layer: dict[int, float]  # the part of an attention layer's output that one map misses, by its norm
    commit_url: str | None = None


@takes(Collapse)
def collapse(options: Collapse) -> CollapseResult:
    """Replace differential layers by plain ones that are fitted to them. Unlike `export`, this is an approximation."""
    model = open_model(options.model, options.revision, options.base)
    model.require_language_model()
    _check(model, options)
    output = Output.at(options.output, options.overwrite, model.folders)
    destination = prepare_push(options, model)
    with output.locked():
        try:
            result = _collapse(model, options, output)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise SettingsError("Out of memory. Lower --tokens or --seq-len.") from error
    return replace(result, commit_url=finish_push(output.path, destination))


def _check(model: Checkpoint, options: Collapse) -> None:
    if not model.is_differential:
        raise CheckpointError(f"{model.name} has no second map of diffattn's to collapse.")
    if model.tokenizer is None:
        raise CheckpointError(f"{model.name} has no tokenizer files, and collapsing needs them. Copy them there.")
    if not 0 <= options.max_kl < math.inf:
        raise SettingsError("--max-kl must be a number of at least 0.")
    if options.all and options.max_kl != Collapse.max_kl:
        raise SettingsError("--all collapses every layer whatever the KL. Leave out --max-kl.")
    if options.tokens is not None and options.tokens < FEWEST_TOKENS:
        raise SettingsError(f"--tokens must be at least {FEWEST_TOKENS}.")
    if options.seq_len is not None and not 8 <= options.seq_len <= model.context:
        raise SettingsError(f"--seq-len must be from 8 to {model.context}, which is the model's context.")


def _collapse(model: Checkpoint, options: Collapse, output: Output) -> CollapseResult:
    seq_len = options.seq_len or min(512 if fits_on_cpu() else 2048, model.context)
    in_attention = {name: tensor for name, tensor in model.tensors.items() if model.layout.in_attention(name)}
    require_space(output.path, total_bytes(model.tensors) + total_bytes(in_attention))
    examples = _examples(model, options, seq_len, output.scratch)
    calibration = Calibration.of(model, examples, options.tokens or default_tokens(), seq_len, output.scratch)
    fitted = Fitted(model, calibration, output.scratch)
    collapsed = sorted(fitted.errors) if options.all else _most_layers(fitted, calibration.choosing, options.max_kl)
    if not collapsed:
        raise SettingsError(f"No layer collapses within {options.max_kl} nats a token. Raise --max-kl, or give --all.")
    (found,) = fitted.measure([collapsed], calibration.reporting)
    if not math.isfinite(found.kl):
        raise VerificationError(f"The logits of {model.name} or of its collapse are not finite.")

    raw_config, tensors = fitted.checkpoint(collapsed)
    before = summarize(model)
    after = summarize(Computed.of(model, raw_config, tensors))
    tokens = int(calibration.reporting.real.sum())
    details = {"kept": after.differential_layers, "kl": found.kl, "agreement": found.agreement, "tokens": tokens}
    costs = {key: [getattr(before, key), getattr(after, key)] for key in ("parameters", "cache_bytes_per_token")}
    record = new_record(model, "collapse", details | costs)
    with output.writing(record) as folder:
        write_model(folder, model, raw_config, tensors, record)
        _ = open_model(folder).tensors  # which checks them against the config
    errors = {layer: math.sqrt(error) for layer, error in fitted.errors.items()}
    return CollapseResult(
        output.path, before, after, after.differential_layers, found.kl, found.agreement, tokens, errors
    )


def _examples(model: Checkpoint, options: Collapse, seq_len: int, scratch: Path) -> Iterator[Example] | None:
    reading = Reading.of(options)
    if options.data is None:
        reading.check_all_was_used()
        return None
    corpus = calibration_corpus(model, as_source(options.data, "data"), reading, seq_len, scratch)
    reading.check_all_was_used()
    corpus.report.log(corpus.settings)
    return corpus.train.examples()


def _most_layers(fitted: Fitted, rows: Rows, max_kl: float) -> list[int]:
    """As many as keep the KL within `max_kl`, taken in the order of the KL that each causes by itself."""

    def is_close(choice: list[int]) -> bool:
        return fitted.measure([choice], rows)[0].kl <= max_kl

    layers = sorted(fitted.errors)
    if is_close(layers):
        return layers
    kl_alone = {}
    for start in range(0, len(layers), _CHOICES_AT_ONCE):
        group = layers[start : start + _CHOICES_AT_ONCE]
        for layer, found in zip(group, fitted.measure([[layer] for layer in group], rows), strict=True):
            kl_alone[layer] = found.kl
    order = sorted(layers, key=lambda layer: kl_alone[layer])
    kept = bisect_left(range(len(order)), True, lo=1, key=lambda count: is_close(order[:-count]))
    return sorted(order[:-kept])
