"""Gives a plain checkpoint differential attention, without changing what it computes."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffattn.checkpoint.model import Checkpoint, config_from_dict, open_checkpoint
from diffattn.checkpoint.output import Output
from diffattn.checkpoint.tensors import ComputedTensor, Tensors
from diffattn.convert.inspection import Summary, summarize
from diffattn.convert.projections import attention_prefix, first_group
from diffattn.convert.streaming import run_streamed
from diffattn.convert.verification import probe_inputs, require_same, require_same_tokens
from diffattn.errors import CheckpointError, SettingsError
from diffattn.families import FAMILIES
from diffattn.hub_configs.folder import new_record, write_model
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.modeling_diff.diff_config import FORMAT_VERSION, architecture_alias
from diffattn.modeling_diff.diff_mix import MIX_NAME

logger = logging.getLogger(__name__)

_FLAGS = {"`diff_variant`": "--variant", "`diff_layers`": "--layers", "`diff_lambda_init`": "--lambda-init"}


@dataclass(frozen=True)
class ConversionResult:
    output: Path
    summary: Summary
    logit_difference: float | None  # the largest, in fp32; None if nothing was verified
    commit_url: str | None = None


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    variant: str = "split",
    layers: str | Sequence[int] | None = None,
    lambda_init: float | str | None = None,
    revision: str | None = None,
    dry_run: bool = False,
    verify: bool = True,
    push_to_hub: str | None = None,
    private: bool = False,
    overwrite: bool = False,
) -> ConversionResult:
    """Write a differential copy of `source` that gives the same logits. Tensors are streamed, never all in memory.

    Args:
        source: A Hub id or a folder.
        output: The folder to write.
        variant: `"split"`, `"shared"`, `"v2"` or `"paper"`.
        layers: The layers to convert, counted from 0: a list, or text such as `"0,8-29"`. All by default.
        lambda_init: λ at the start: a number strictly between 0 and 1, or `"paper"`.
        revision: A branch, tag or commit of a Hub repo.
        dry_run: Read only the config and the headers, and write nothing.
        verify: Compare the output with the source, a layer at a time, before it is put in place.
        push_to_hub: Upload the result to this repo, written as `owner/name` or `owner/name@branch`.
        private: Create that repo private.
        overwrite: Replace an earlier output of diffattn.
    """
    checkpoint = open_checkpoint(source, revision, download=not dry_run)
    target = Output.at(output)
    target.check(overwrite, [checkpoint.location.folder])
    planned = plan_conversion(checkpoint, variant, layers, lambda_init)
    config, tensors = planned.config, planned.tensors
    summary = summarize(config, tensors, checkpoint.dtype)
    if dry_run:
        target.require_space(summary.disk_bytes)
        return ConversionResult(target.path, summary, None)

    if checkpoint.tokenizer is None:
        logger.warning("%s has no tokenizer files, so the output has none either.", checkpoint.name)
    settings = {"variant": variant, "layers": config.diff_layers, "lambda_init": config.diff_lambda_init}
    record = new_record(checkpoint, "convert", settings)
    destination = prepare_push(push_to_hub, private, checkpoint)
    with target.locked():
        target.check(overwrite)
        target.require_space(summary.disk_bytes)
        with target.staged(record) as folder:
            write_model(folder, checkpoint, planned.raw_config, tensors, record)
            difference = _verify(checkpoint, open_checkpoint(folder)) if verify else None
    return ConversionResult(target.path, summary, difference, finish_push(target.path, destination))


def plan_conversion(
    source: Checkpoint, variant: str, layers: str | Sequence[int] | None, lambda_init: float | str | None
) -> Checkpoint:
    """The converted model, with its tensors still in the source's files."""
    if source.is_differential:
        raise CheckpointError(f"{source.name} is already converted. Give its source, or go on to `diffattn finetune`.")
    planned = Checkpoint(source.location, *_differential_config(source, variant, layers, lambda_init))
    planned.tensors = source.tensors | _new_tensors(source, planned.config)
    return planned


def _differential_config(
    checkpoint: Checkpoint, variant: str, layers: str | Sequence[int] | None, lambda_init: float | str | None
) -> tuple[dict[str, Any], Any]:
    family = FAMILIES[checkpoint.family]
    if isinstance(layers, str):
        layers = _parse_layers(layers, checkpoint.config.num_hidden_layers)
    raw = checkpoint.raw_config | {
        "model_type": family.config.model_type,
        "architectures": [architecture_alias(family.causal_lm.__name__)],
        "diff_format_version": FORMAT_VERSION,
        "diff_variant": variant,
        "diff_layers": None if layers is None else sorted(set(layers)),
        "diff_lambda_init": _number_if_possible(lambda_init),
    }
    try:
        config = config_from_dict(raw)
    except ValueError as error:
        raise SettingsError(re.sub("|".join(_FLAGS), lambda field: _FLAGS[field[0]], str(error))) from error
    return raw | {"diff_lambda_init": config.diff_lambda_init}, config


def _parse_layers(text: str, depth: int) -> list[int]:
    layers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[-–]\s*(\d{1,9})\s*)?", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, -1)
        if not first <= last < depth:
            raise SettingsError(f"--layers takes numbers and ranges from 0 to {depth - 1}, as in 0,2-5; not {text!r}.")
        layers += range(first, last + 1)
    return layers


def _number_if_possible(value: float | str | None) -> float | str | None:
    try:
        return None if value is None else float(value)
    except ValueError:
        return value


def _new_tensors(checkpoint: Checkpoint, config: Any) -> Tensors:
    tensors: Tensors = {}
    cloned = ("q_proj.", "k_proj.") if config.variant.splits_keys else ("q_proj.",)
    for layer in config.differential_layers:
        prefix = attention_prefix(layer)
        for name, tensor in first_group(checkpoint.tensors, config, layer).items():
            if name.startswith(cloned):
                tensors[f"{prefix}twin.{name}"] = tensor
        mix = config.variant.mix(config, layer)
        mix.reset(retrofit=True)
        for name, values in mix.state_dict().items():
            tensors[f"{prefix}{MIX_NAME}.{name}"] = ComputedTensor.holding(values)
    return tensors


def _verify(source: Checkpoint, converted: Checkpoint) -> float:
    require_same_tokens(source, converted)
    inputs = probe_inputs(source)
    expected = run_streamed(source.config, source.tensors, inputs)
    return require_same(expected, run_streamed(converted.config, converted.tensors, inputs))
