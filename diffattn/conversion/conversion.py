"""Gives a plain checkpoint differential attention, without changing what it computes."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffattn.conversion.inspection import Summary, summarize
from diffattn.conversion.verification import probe_inputs, refusing_a_misfit, require_same, require_same_tokens
from diffattn.core.families import Layout, is_listed, stock_class_name, variants_of
from diffattn.core.interface import read_ranges, takes
from diffattn.devices.cards import read_card
from diffattn.errors import CheckpointError, SettingsError
from diffattn.hub_configs.model_folder import new_record, write_model
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.modeling_diff.diff_config import FORMAT_VERSION, architecture_alias
from diffattn.modeling_diff.diff_families import MODEL_TYPE_PREFIX, source_type
from diffattn.runs.disk import require_space
from diffattn.runs.output import Output
from diffattn.weights.computed import Computed
from diffattn.weights.model import Checkpoint, config_from_dict
from diffattn.weights.opening import open_model
from diffattn.weights.projections import new_tensors
from diffattn.weights.streaming import run_streamed
from diffattn.weights.tensors import Tensors
from diffattn.weights.unborn import bare_config
from diffattn_settings.commands import Convert, Converting

logger = logging.getLogger(__name__)

_FLAGS = {"`diff_variant`": "--variant", "`diff_layers`": "--layers", "`diff_lambda_init`": "--lambda-init"}


@dataclass(frozen=True)
class ConversionResult:
    output: Path
    summary: Summary
    logit_difference: float | None  # the largest, in fp32; None if nothing was verified
    commit_url: str | None = None


@dataclass(frozen=True)
class ConversionPlan:
    source: Checkpoint
    converted: Checkpoint  # with its tensors still in the source's files
    verify: bool

    @property
    def converts(self) -> bool:
        return self.converted is not self.source

    @property
    def settings(self) -> dict[str, Any]:
        config = self.converted.config
        return {"variant": config.diff_variant, "layers": config.diff_layers, "lambda_init": config.diff_lambda_init}

    @property
    def record(self) -> dict[str, Any]:
        return new_record(self.source, "convert", self.settings)


@takes(Convert)
def convert(options: Convert) -> ConversionResult:
    """Write a differential copy of `source` that gives the same logits. Tensors are streamed, never all in memory."""
    card = read_card(options.card, options.dry_run)
    source: Checkpoint | None = bare_config(options.source) if card else None
    source = source or open_model(options.source, options.revision, options.base, download=not options.dry_run)
    output = Output.at(options.output, options.overwrite, source.folders)
    plan = plan_conversion(source, options)
    summary = summarize(plan.converted)
    if card:
        room = card.count * card.hardware.memory - summary.disk_bytes
        tokens = (
            f"leave room for {int(room / summary.cache_bytes_per_token):,} tokens of cache"
            if room > 0
            else "do not fit"
        )
        logger.info("Converting needs no GPU. On %s, the weights %s.", card, tokens)
        return ConversionResult(output.path, summary, None)
    if options.dry_run:
        require_space(output.path, summary.disk_bytes)
        return ConversionResult(output.path, summary, None)
    if source.tokenizer is None:
        logger.warning("%s has no tokenizer files, so the output has none either.", source.name)
    destination = prepare_push(options, source)
    with output.locked(), output.writing(plan.record, summary.disk_bytes) as folder:
        difference = write_conversion(plan, folder)
    return ConversionResult(output.path, summary, difference, finish_push(output.path, destination))


def plan_conversion(source: Checkpoint, options: Converting) -> ConversionPlan:
    if source.is_diffllama:
        raise CheckpointError(f"{source.name} is a 'diffllama', and so differential already. Use `diffattn finetune`.")
    if source.is_differential:
        raise CheckpointError(f"{source.name} is already converted. Give its source, or go on to `diffattn finetune`.")
    tensors = source.tensors
    raw = differential_config(source.raw_config, source.layout, options)

    def with_twins(model: Checkpoint) -> Tensors:
        return tensors | new_tensors(tensors, model.layout, *model.layout.differential)

    converted = Computed(source.location, raw, config_from_dict(raw), base=source, compute=with_twins)
    with refusing_a_misfit(source.config, "its files hold its queries in a form of their own"):
        _ = converted.tensors
    if not is_listed(source.config):
        logger.info("The family %s is not among those tested, so this conversion is always verified.", source.family)
    return ConversionPlan(source, converted, options.verify or not is_listed(source.config))


def write_conversion(plan: ConversionPlan, folder: Path) -> float | None:
    """Returns the largest difference between the logits, if the plan asks for verification."""
    write_model(folder, plan.source, plan.converted.raw_config, plan.converted.tensors, plan.record)
    return _verify(plan.source, open_model(folder)) if plan.verify else None


def differential_config(raw: dict[str, Any], layout: Layout, options: Converting) -> dict[str, Any]:
    """The config of the converted model, from `raw`, which is its source's."""
    family = source_type(layout.model.config)
    variant = options.variant or variants_of(layout.family)[0]
    if not (options.variant or layout.family.splits_keys):
        logger.info("The variant is %s, because the second map of this model cannot have keys of its own.", variant)
    layers: Any = options.layers
    if isinstance(layers, int):
        layers = [layers]
    elif layers and all(isinstance(part, str) for part in layers):  # text, or a list from a config file
        text = layers if isinstance(layers, str) else ",".join(map(str, layers))
        layers = read_ranges(text, "--layers", len(layout.layers))
    raw = raw | {
        "model_type": MODEL_TYPE_PREFIX + family,
        "architectures": [architecture_alias("Diff" + stock_class_name(layout.model.config))],
        "diff_format_version": FORMAT_VERSION,
        "diff_variant": variant,
        "diff_layers": None if layers is None else sorted(set(layers)),
        "diff_lambda_init": _number_if_possible(options.lambda_init),
    }
    try:
        config = config_from_dict(raw)
    except ValueError as error:
        raise SettingsError(re.sub("|".join(_FLAGS), lambda field: _FLAGS[field[0]], str(error))) from error
    if not set(config.differential_layers) & set(layout.attending):
        raise SettingsError(f"--layers names no layer that has attention. Those are {layout.attending}.")
    if config.variant.by_group and all(config.variant.heads_per_twin(layout.heads(i)) == 1 for i in layout.attending):
        logger.warning(
            "Each head of this model has keys of its own, so `grouped` saves nothing: it doubles the heads as "
            "`shared` does. Use --variant shared."
        )
    return raw | {"diff_lambda_init": config.diff_lambda_init}


def _number_if_possible(value: float | str | None) -> float | str | None:
    try:
        return None if value is None else float(value)
    except ValueError:
        return value


def _verify(source: Checkpoint, converted: Checkpoint) -> float:
    require_same_tokens(source, converted)
    inputs = probe_inputs(source)
    with refusing_a_misfit(source.config, "it cannot be run a layer at a time to be verified"):
        expected = run_streamed(source.config, source.tensors, inputs)
    with refusing_a_misfit(source.config):
        return require_same(expected, run_streamed(converted.config, converted.tensors, inputs))
