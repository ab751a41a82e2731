"""A checkpoint: its config, its tensors and where they came from, checked against each other."""

import copy
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig

from diffattn.checkpoint.digests import weights_digest
from diffattn.checkpoint.json_files import read_object
from diffattn.checkpoint.location import ADAPTER_CONFIG_FILE, CONFIG_FILE, Location, locate
from diffattn.checkpoint.reading import read_tensors
from diffattn.checkpoint.record import CARD_FILE, RECORD_FILE, read_record
from diffattn.checkpoint.side_files import load_tokenizer, side_files
from diffattn.checkpoint.skeleton import build_skeleton, load_into
from diffattn.checkpoint.tensors import Tensors
from diffattn.errors import CheckpointError
from diffattn.families import FAMILIES, Layout
from diffattn.modeling_diff.diff_config import MODEL_TYPE_PREFIX, DiffConfig
from diffattn.modeling_diff.diff_mix import BLEND_NAME

_WEIGHT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_QUANTIZED = "{} is quantized ({}). Give the unquantized model; the result can be quantized afterwards."


@dataclass
class Checkpoint:
    """Opening reads only the config. Weights and tokenizer are fetched and checked on first use."""

    location: Location
    raw_config: dict[str, Any]  # as in the file, so that a copy keeps its spelling
    config: Any
    download: bool = True  # False: read a Hub repo's headers in place

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def is_differential(self) -> bool:
        return isinstance(self.config, DiffConfig)

    @property
    def variant(self) -> str | None:
        return self.config.diff_variant if self.is_differential else None

    @property
    def source_repo(self) -> str | None:
        """The Hub repo that this model was first made from."""
        return self.record.get("source", {}).get("repo_id") if "source" in self.record else self.location.repo_id

    @property
    def family(self) -> str:
        return self.config.model_type.removeprefix(MODEL_TYPE_PREFIX)

    @property
    def layout(self) -> Layout:
        return Layout(self.config)

    @property
    def has_experts(self) -> bool:
        return any(self.layout.experts in name for name in self.tensors)

    @property
    def ramps_norm(self) -> bool:
        """True for a `paper` model whose norm is not fully on yet, so that fine-tuning has to ramp it in."""
        return any(tensor.load().item() < 1 for name, tensor in self.tensors.items() if name.endswith(BLEND_NAME))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that `from_pretrained` gives by default."""
        if self.config.dtype:
            return self.config.dtype
        weights = [t for t in self.stored_tensors().values() if t.dtype in _WEIGHT_DTYPES]
        return max(weights, key=lambda tensor: tensor.nbytes).dtype if weights else torch.float32

    @cached_property
    def record(self) -> dict[str, Any]:
        self.location.fetch([RECORD_FILE] if RECORD_FILE in self.location.files else [])
        return read_record(self.location.folder)

    @property
    def last_finetune(self) -> dict[str, Any] | None:
        """The latest step of its history that trained it."""
        return next((step for step in reversed(self.record.get("steps", [])) if step["command"] == "finetune"), None)

    @cached_property
    def tokenizer(self) -> Any | None:
        self.location.fetch(side_files(self.location) + ([CARD_FILE] if CARD_FILE in self.location.files else []))
        return load_tokenizer(self.location, self.config)

    @cached_property
    def tensors(self) -> Tensors:
        tensors = self.layout.as_causal_lm(self._read())
        self._check_tensors(tensors)
        return tensors

    def _read(self) -> Tensors:
        return read_tensors(self.location, self.raw_config.get("transformers_weights"), self.download)

    def stored_tensors(self) -> Tensors:
        """The same as `tensors` for a known family. For any other, it is whatever the model's files hold."""
        known_layout = self.family in FAMILIES and "quantization_config" not in self.raw_config
        return self.tensors if known_layout else self._read()

    @cached_property
    def digest(self) -> str:
        """A hash of the weights. It is cached, since it reads them all and `retrofit` needs it in three stages."""
        return weights_digest(self.raw_config, self.stored_tensors())

    def _check_tensors(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            if tensor.dtype not in _WEIGHT_DTYPES:
                raise CheckpointError(_QUANTIZED.format(self.name, f"{name} is {tensor.dtype}"))
        depth, layout = self.config.num_hidden_layers, self.layout
        if not any(name.startswith(layout.layer(depth - 1) + ".") for name in tensors):
            raise self._mismatch(f"`num_hidden_layers` is {depth}, and there are no tensors for the last layer")
        if layout.head not in tensors and not self.config.tie_word_embeddings:
            raise self._mismatch(f"{layout.head} is missing, and `tie_word_embeddings` is false")
        try:
            skeleton = build_skeleton(self.config)
        except Exception as error:  # a config can be wrong in any way that the family's constructor minds
            raise CheckpointError(f"No model can be built from the config of {self.name}: {error!r}") from error
        shapes = {n: torch.empty(t.shape, device="meta") for n, t in layout.with_tied_head(tensors).items()}
        report = load_into(skeleton, shapes, device="meta")
        for name, found, expected in sorted(report.mismatched_keys):
            raise self._mismatch(f"{name} has shape {list(found)}, not {list(expected)}")
        for name in sorted([*report.missing_keys, *report.conversion_errors]):
            raise self._mismatch(f"{name} is missing or incomplete")

    def _mismatch(self, reason: str) -> CheckpointError:
        return CheckpointError(f"The weights of {self.name} do not fit its {CONFIG_FILE}: {reason}.")


def open_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, *, download: bool = True, any_family: bool = False
) -> Checkpoint:
    """Open a Hub id or a folder. None of its code is run. `any_family` admits all that Transformers can load."""
    location = locate(model, revision)
    raw = read_object(location.folder / CONFIG_FILE)
    if ADAPTER_CONFIG_FILE in location.files:
        raise CheckpointError(
            f"{location.name} holds an adapter, which Transformers would apply on loading. "
            "Merge it first (`merge_and_unload`), or move it away."
        )
    if not any_family and (raw.get("quantization_config") or raw.get("quantization")):
        raise CheckpointError(_QUANTIZED.format(location.name, "its config says so"))

    model_type = raw.get("model_type")
    if model_type == "mistral" and "layer_types" in raw:
        model_type = "ministral"  # as AutoConfig reads it
    known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    if not known or not (any_family or str(model_type).removeprefix(MODEL_TYPE_PREFIX) in FAMILIES):
        raise CheckpointError(
            f"{location.name} has `model_type` {model_type!r}, which is not supported. "
            f"The supported families are {', '.join(FAMILIES)}."
        )
    try:
        config = config_from_dict(raw)
    except Exception as error:  # huggingface_hub's validation errors derive from Exception alone
        reason = " ".join(str(error).split())
        raise CheckpointError(f"The {CONFIG_FILE} of {location.name} is invalid: {reason}") from error
    for name in config.architectures or []:
        if not name.endswith(("ForCausalLM", "Model")):
            raise CheckpointError(f"{location.name} is a {name}. Give a causal language model.")
    return Checkpoint(location, raw, config, download)


def config_from_dict(raw: dict[str, Any]) -> Any:
    return AutoConfig.for_model(**copy.deepcopy(raw))
