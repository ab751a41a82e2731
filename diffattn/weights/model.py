"""A checkpoint: its config, its tensors and where they came from, checked against each other."""

import errno
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, Mxfp4Config

from diffattn.core.compat import dtypes_on_loading
from diffattn.core.families import DIFFLLAMA, Layout, auto_class, is_classifier, is_listed
from diffattn.errors import CheckpointError
from diffattn.modeling_diff.diff_config import DiffConfig
from diffattn.modeling_diff.diff_families import MODEL_TYPE_PREFIX, source_type
from diffattn.modeling_diff.diff_mix import BLEND_NAME
from diffattn.modeling_diff.modeling_diff import INSTALLED, UNLISTED
from diffattn.weights.dequantizing import quantization_of
from diffattn.weights.digests import sample_digest, weights_digest
from diffattn.weights.loading import for_text_alone, four_bit_options, keep_4bit_layout
from diffattn.weights.location import ADAPTER_CONFIG_FILE, CONFIG_FILE, Location
from diffattn.weights.mxfp4 import has_mxfp4, unpacked
from diffattn.weights.reading import read_tensors
from diffattn.weights.record import CARD_FILE, RECORD_FILE, history_in, read_record
from diffattn.weights.side_files import load_tokenizer, side_files, tokenizer_files
from diffattn.weights.skeleton import build_skeleton, load_into, no_progress_bars
from diffattn.weights.tensors import Tensors, dtype_name

_WEIGHT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
QUANTIZED = "{} is quantized ({}). Give the unquantized model; the result can be quantized afterwards."


@dataclass
class Checkpoint:
    """Opening reads only the config. Weights and tokenizer are fetched and checked on first use."""

    location: Location
    raw_config: dict[str, Any]  # as in the file, so that a copy keeps its spelling
    config: Any
    download: bool = True  # False: read a Hub repo's headers in place
    given_tokenizer: Any = None  # in place of the one in its files

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def origin(self) -> Location:
        """What the user named. For a merged adapter, `location` is that of its base."""
        return self.location

    @property
    def folders(self) -> list[Path]:
        """Those that it is read from, and that an output must stay clear of."""
        return [self.location.folder]

    @property
    def side_paths(self) -> dict[str, Path]:
        return {name: self.location.folder / name for name in side_files(self.location)}

    def from_pretrained(self, four_bit: bool = False, **options: Any) -> Any:
        """Load the whole model, to score or to train it. `options` are those of Transformers' `from_pretrained`.

        That would by default fetch kernels for some layers from the Hub, and fail without a network.
        """
        self.stored_tensors()  # this names a damaged file, which Transformers would not
        options["attn_implementation"] = for_text_alone(self.config, options.get("attn_implementation"))
        if four_bit:
            options |= four_bit_options(options["dtype"])
        try:
            with no_progress_bars():
                model, report = self._load(output_loading_info=True, use_kernels=False, **options)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # from offloading, which writes
                raise
            raise CheckpointError(f"Cannot read {self.name}: {error}") from error
        self.require_unchanged()
        if report["missing_keys"]:
            raise CheckpointError(f"{self.name} lacks {min(report['missing_keys'])}, which would be random.")
        keep_4bit_layout(model)
        return model

    def require_unchanged(self) -> None:
        """Its files are read long after it was opened, and another job may have saved into its folder since."""
        changed = self.origin.changed_files()
        of_weights = {name for name in changed if name.endswith((".safetensors", ".bin", ".index.json"))}
        if names := of_weights | tokenizer_files(changed) | (changed & {CONFIG_FILE, ADAPTER_CONFIG_FILE}):
            raise CheckpointError(
                f"{self.origin.folder / min(names)} changed while this command was using {self.name}. "
                "Restore it and run the command again, or give a copy of the model that nothing else writes."
            )

    def _load(self, **options: Any) -> Any:
        if has_mxfp4(self.raw_config):  # the kernels for MXFP4 have no backward pass
            options.setdefault("quantization_config", Mxfp4Config(dequantize=True))
        return auto_class(self.config).from_pretrained(self.location.folder, trust_remote_code=False, **options)

    @property
    def is_differential(self) -> bool:
        return isinstance(self.config, DiffConfig)

    @property
    def is_diffllama(self) -> bool:
        """Whether it is Transformers' own differential architecture."""
        return self.config.model_type == DIFFLLAMA

    @property
    def is_classifier(self) -> bool:
        return is_classifier(self.config)

    def require_language_model(self) -> None:
        if self.is_classifier:
            raise CheckpointError(
                f"{self.name} is a classifier, and this needs a causal language model. A classifier can be converted, "
                "inspected, evaluated, exported and pushed, and trained with your own tools."
            )

    @property
    def variant(self) -> str | None:
        return self.config.diff_variant if self.is_differential else None

    @cached_property
    def source(self) -> dict[str, Any]:
        """What this model was first made from: a Hub repo, or a folder. A hash stands in for the folder's path."""
        recorded = self.record.get("source", {})
        if recorded.get("repo_id") or recorded.get("hash"):
            return recorded
        if self.location.repo_id:
            return recorded or {"repo_id": self.location.repo_id, "revision": self.location.commit}
        return {"repo_id": None, "revision": None, "hash": sample_digest(self.stored_tensors())}

    @property
    def family(self) -> str:
        return source_type(self.config)

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def context(self) -> int:
        """The most tokens that it can take."""
        return getattr(self.text_config, "max_position_embeddings", None) or 1 << 30

    @property
    def vocabulary(self) -> int | None:
        """The rows of its embedding."""
        return getattr(self.text_config, "vocab_size", None)

    @cached_property
    def layout(self) -> Layout:
        try:
            return Layout(build_skeleton(self.config))
        except CheckpointError:
            raise
        except Exception as error:  # a config can be wrong in any way that the family's constructor minds
            raise CheckpointError(f"No model can be built from the config of {self.name}: {error!r}") from error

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
        self.location.fetch([RECORD_FILE])
        return read_record(self.location.folder)

    @property
    def history(self) -> list[dict[str, Any]]:
        """An entry for each command that had a part in making it."""
        return history_in(self.record)

    @property
    def trainings(self) -> list[dict[str, Any]]:
        """The entries of its history that trained it: a `finetune`, or the `merge` of an adapter."""
        return [entry for entry in self.history if entry["command"] in ("finetune", "merge")]

    @property
    def last_finetune(self) -> dict[str, Any] | None:
        return self.trainings[-1] if self.trainings else None

    @cached_property
    def tokenizer(self) -> Any | None:
        return self.given_tokenizer or self._own_tokenizer()

    def _own_tokenizer(self) -> Any | None:
        self.location.fetch([*side_files(self.location), CARD_FILE])
        return load_tokenizer(self.location, self.config)

    @cached_property
    def tensors(self) -> Tensors:
        """By the names of the model's modules."""
        tensors = {name: self.in_files[stored] for stored, name in self._module_names.items()}
        self._check_tensors(unpacked(tensors))
        return tensors

    @cached_property
    def in_files(self) -> Tensors:
        """All that its files hold, by the names that they use."""
        return read_tensors(self.location, self.raw_config.get("transformers_weights"), self.download)

    @cached_property
    def _module_names(self) -> dict[str, str]:
        depth = self.text_config.num_hidden_layers
        if not any(f".{depth - 1}." in name for name in self.in_files):  # before a model of that depth is built
            raise self._mismatch(f"`num_hidden_layers` is {depth}, and there are no tensors for the last layer")
        # Old files also hold RoPE's frequencies, which are unused.
        return self.layout.module_names([name for name in self.in_files if not name.endswith("rotary_emb.inv_freq")])

    def as_in_files(self, tensors: Tensors) -> Tensors:
        """Name the tensors of a model that is made from this one as this one's files do, for other tools' sake."""
        stored = {name: old for old, name in self._module_names.items()}
        if all(name.endswith(f".{old}") for name, old in stored.items()):  # a bare backbone, as GPT-2's files are
            return tensors
        stack = old_stack = self.layout.stack
        for name, old in stored.items():
            if self.layout.within_layer(name) and old.endswith(name.removeprefix(stack)):
                old_stack = old.removesuffix(name.removeprefix(stack))
                break

        def old_name(name: str) -> str:
            return stored.get(name, old_stack + name.removeprefix(stack) if self.layout.within_layer(name) else name)

        return {old_name(name): tensor for name, tensor in tensors.items()}

    @property
    def has_known_layout(self) -> bool:
        return (self.is_differential or is_listed(self.config)) and not is_quantized(self.raw_config)

    def stored_tensors(self) -> Tensors:
        """The same as `tensors` for a known family. For any other, it is whatever the model's files hold."""
        return self.tensors if self.has_known_layout else self.in_files

    def tensors_as_loaded(self, dtype: torch.dtype) -> Tensors:
        """As `from_pretrained` gives them for `dtype`. It keeps a few in fp32, such as the biases of a router."""
        names = [name for name, tensor in self.tensors.items() if tensor.dtype.is_floating_point]
        dtypes = dtypes_on_loading(build_skeleton(self.config, dtype), names)
        return self.tensors | {name: self.tensors[name].to(kind) for name, kind in zip(names, dtypes, strict=True)}

    @cached_property
    def digest(self) -> str:
        """A hash of the weights. It is cached, since it reads them all and `retrofit` needs it in three stages."""
        return weights_digest(self.raw_config, self.stored_tensors())

    @property
    def fingerprint(self) -> str:
        """By this a run, or a training checkpoint, knows the model that it began from."""
        return hashlib.sha256(self.digest.encode()).hexdigest()

    def _check_tensors(self, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            if tensor.dtype not in _WEIGHT_DTYPES and name.endswith(("weight", "_proj", "_blocks")):
                raise CheckpointError(QUANTIZED.format(self.name, f"{name} is {tensor.dtype}"))
        layout = self.layout
        if layout.head not in tensors and not layout.tied:
            raise self._mismatch(f"{layout.head} is missing, and `tie_word_embeddings` is false")
        shapes = {name: tuple(tensor.shape) for name, tensor in layout.with_tied_head(tensors).items()}
        if shapes == {name: tuple(tensor.shape) for name, tensor in layout.model.state_dict().items()}:
            return
        # They may still fit, as the loader fuses experts and ignores what a model has no place for.
        blanks = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        report = load_into(build_skeleton(self.config), blanks, device="meta")
        if report.mismatched_keys:
            name, found, expected = min(report.mismatched_keys)
            raise self._mismatch(f"{name} has shape {list(found)}, not {list(expected)}")
        missing = [*report.missing_keys, *report.conversion_errors]
        if missing:
            raise self._mismatch(f"{min(missing)} is missing or incomplete")

    def _mismatch(self, reason: str) -> CheckpointError:
        return CheckpointError(f"The weights of {self.name} do not fit its {CONFIG_FILE}: {reason}.")


def with_text_setting(raw: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A wrapper keeps the language model's settings in a config of their own."""
    if "text_config" in raw:
        return raw | {"text_config": raw["text_config"] | {key: value}}
    return raw | {key: value}


def with_dtype(raw: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    spellings = [key for key in ("dtype", "torch_dtype") if key in raw] or ["dtype"]
    return raw | dict.fromkeys(spellings, dtype_name(dtype))


def untied(raw: dict[str, Any]) -> dict[str, Any]:
    return with_text_setting(raw, "tie_word_embeddings", False) | {"tie_word_embeddings": False}


def require_supported(raw: dict[str, Any], name: str, any_family: bool = False) -> Any:
    """Returns the config."""
    model_type = raw.get("model_type")
    if not (isinstance(model_type, str) and model_type in CONFIG_MAPPING):
        raise CheckpointError(
            f"{name} has `model_type` {model_type!r}, which is not supported by this version of Transformers. "
            "A later one may have it; diffattn never runs a checkpoint's own code."
        )
    if not (any_family or model_type.removeprefix(MODEL_TYPE_PREFIX) in (*INSTALLED, *UNLISTED)):
        raise CheckpointError(f"{name} is a {model_type}, which is not supported: it is no causal language model.")
    try:
        config = config_from_dict(raw)
    except Exception as error:  # huggingface_hub's validation errors derive from Exception alone
        reason = " ".join(str(error).split())
        raise CheckpointError(f"The {CONFIG_FILE} of {name} is invalid: {reason}") from error
    return config


def is_quantized(raw: dict[str, Any]) -> bool:
    return bool(quantization_of(raw) or raw.get("quantization")) and not has_mxfp4(raw)


def config_from_dict(raw: dict[str, Any]) -> Any:
    if raw["model_type"] == "mistral" and "layer_types" in raw:
        raw = raw | {"model_type": "ministral"}  # as AutoConfig reads it
    # Transformers writes infinity as {"__float__": "Infinity"}.
    raw = json.loads(json.dumps(raw), object_hook=lambda o: float(o["__float__"]) if "__float__" in o else o)
    return AutoConfig.for_model(**raw)
