"""Merges any PEFT adapter. PEFT does the arithmetic, on a model that holds only a few layers' weights at a time."""

import re
import warnings
from functools import partial
from typing import Any

import torch
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, get_peft_model, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from diffattn.core.compat import unsharded
from diffattn.core.families import Layout
from diffattn.errors import CheckpointError
from diffattn.weights.computed import Computed
from diffattn.weights.json_files import read_object
from diffattn.weights.location import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS, Location
from diffattn.weights.model import Checkpoint, config_from_dict, untied, with_text_setting
from diffattn.weights.mxfp4 import has_mxfp4, unpacked
from diffattn.weights.reading import read_file
from diffattn.weights.skeleton import build_skeleton, load_into
from diffattn.weights.tensors import ComputedTensor, LazyTensor, Tensors, total_bytes

ADAPTER_PREFIX = "base_model.model."
# In these, each layer's adapter stands alone. Other kinds share tensors among layers, and need the whole model at once.
_BY_LAYER = ("LORA", "IA3", "LOHA", "LOKR")
# Beside an embedding that was trained or resized, PEFT saves copies that it does not read.
_COPIES = re.compile(r"\.(modules_to_save|original_module)\.|head\.token_adapter\.")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)\.")
_STARTS_BESIDE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_OLD_WEIGHTS = "adapter_model.bin"
_BYTES_AT_ONCE = 1 << 27  # as stored; a larger layer is taken whole


def merge_adapter(base: Checkpoint, adapter: Location, tokens: int = 0) -> tuple[dict[str, Any], Tensors]:
    """The merged model's config and tensors. The adapter may untie the head, or have more `tokens`."""
    _check_can_merge(base, adapter)
    stored = read_adapter(adapter)
    text = _language_model(base)
    if text and any(name.startswith(f"{ADAPTER_PREFIX}{text.layout.stack}.") for name in stored):
        return _merged_into_language_model(base, text, adapter, tokens)

    layout = base.layout
    trained = {_WRAPPERS.sub(".", place): stored[name] for name, place in _places(stored, layout).items()}
    raw = base.raw_config
    plain = layout.with_tied_head(unpacked(base.tensors))
    saved = [trained[name].shape[0] for name in (layout.embedding, layout.head) if name in trained]
    rows = max(saved or [tokens, plain[layout.embedding].shape[0]])
    if rows != plain[layout.embedding].shape[0]:
        raw = with_text_setting(raw, "vocab_size", rows)
        tables = plain.keys() & {layout.embedding, layout.head, layout.head.removesuffix("weight") + "bias"}
        plain |= {name: _resized(plain[name], rows) for name in tables}

    merged = merge_into(plain, raw, base, adapter)
    embedding = merged[layout.embedding].load()  # at once, so that a misfit is refused before any work
    packed = plain.keys() - layout.with_tied_head(base.tensors).keys()  # experts in MXFP4 stay as they are
    tensors = base.tensors | {name: merged[name].to(plain[name].dtype) for name in merged if name not in packed}
    if layout.tied and torch.equal(embedding, merged[layout.head].load()):
        del tensors[layout.head]
    elif layout.tied:
        raw = untied(raw)
    return raw, tensors


def read_adapter(adapter: Location) -> Tensors:
    is_old = _OLD_WEIGHTS in adapter.files and ADAPTER_WEIGHTS not in adapter.files
    entry = _OLD_WEIGHTS if is_old else ADAPTER_WEIGHTS
    adapter.fetch([entry])
    return read_file(adapter.weight_file(entry))


def _places(trained: Tensors, layout: Layout) -> dict[str, str]:
    """Each tensor's name under today's modules. An adapter may be older than a renaming of them."""
    names = layout.module_names([name.removeprefix(ADAPTER_PREFIX) for name in trained])
    return {name: names[name.removeprefix(ADAPTER_PREFIX)] for name in trained}


def _resized(table: LazyTensor, rows: int) -> LazyTensor:
    """New rows are the mean of the others, around which Transformers draws them. The adapter usually has its own."""

    def compute() -> torch.Tensor:
        old = table.load()[:rows]
        return torch.cat([old, old.float().mean(0).to(old.dtype).expand(rows - len(old), *old.shape[1:])])

    return ComputedTensor(table.dtype, (rows, *table.shape[1:]), compute)


def _language_model(base: Checkpoint) -> Checkpoint | None:
    """What `AutoModelForCausalLM` loads of some wrappers, and so what an adapter may have been trained on."""
    if base.text_config is base.config or type(base.text_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    return Computed.of(base, base.text_config.to_dict() | {"tie_word_embeddings": base.layout.tied}, {})


def _merged_into_language_model(
    base: Checkpoint, text: Checkpoint, adapter: Location, tokens: int
) -> tuple[dict[str, Any], Tensors]:
    layouts = (base.layout, text.layout)
    outer, inner = ([layout.stack.rpartition(".")[0] + ".", layout.head.removesuffix("weight")] for layout in layouts)

    def moved(tensors: Tensors, old: list[str], new: list[str]) -> Tensors:
        places = list(zip(old, new, strict=True))
        return {
            to + name.removeprefix(at): tensors[name] for at, to in places for name in tensors if name.startswith(at)
        }

    text = Computed.of(base, text.raw_config, moved(base.tensors, outer, inner))
    text_raw, merged = merge_adapter(text, adapter, tokens)
    raw = with_text_setting(base.raw_config, "vocab_size", text_raw["vocab_size"])
    others = {name: tensor for name, tensor in base.tensors.items() if not name.startswith(tuple(outer))}
    return (raw if text_raw["tie_word_embeddings"] else untied(raw)), others | moved(merged, inner, outer)


def merge_into(plain: Tensors, raw_config: dict[str, Any], base: Checkpoint, adapter: Location) -> Tensors:
    """`plain`, which is all or some of the base's tensors, with the adapter merged in. The result is in fp32."""
    settings = read_object(adapter.folder / ADAPTER_CONFIG_FILE)
    trained = read_adapter(adapter)
    config = config_from_dict(raw_config)
    layout = base.layout
    places = _places(trained, layout)
    layers_at_once = max(1, _BYTES_AT_ONCE * len(layout.layers) // total_bytes(plain))
    is_by_layer = settings["peft_type"] in _BY_LAYER and settings.get("init_lora_weights") != "loftq"

    def part_of(name: str) -> int | None:
        layer = layout.layer_of(name)
        return layer // layers_at_once if is_by_layer and layer is not None else None

    @unsharded()
    def merged(part: int | None) -> dict[str, torch.Tensor]:
        model = build_skeleton(config)
        loaded = {name: plain[name].load().to(torch.float32, copy=True) for name in plain if part_of(name) == part}
        load_into(model, loaded)
        if layout.tied:
            model.get_output_embeddings().weight = model.get_input_embeddings().weight
        own = {name: place for name, place in places.items() if part_of(place) == part}
        try:
            state = _merged_by_peft(model, *_narrowed(settings, trained, own)).state_dict()
        except (AttributeError, ImportError, KeyError, RuntimeError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:300].removesuffix(".")
            raise CheckpointError(f"The adapter in {adapter.name} does not fit {base.name}: {reason}.") from error
        state = {name: tensor for name, tensor in state.items() if part_of(name) == part}
        state |= layout.as_stored(dict(state))
        # Files may hold tensors that the model has no place for, such as GPT-2's masks.
        return {name: state.get(name, tensor) for name, tensor in loaded.items()}

    held: dict[str, torch.Tensor] = {}

    def compute(name: str) -> torch.Tensor:
        if name not in held:
            held.clear()  # first, so that only one part is ever in memory
            held.update(merged(part_of(name)))
        return held[name]

    return {name: ComputedTensor(torch.float32, tensor.shape, partial(compute, name)) for name, tensor in plain.items()}


def _narrowed(settings: dict[str, Any], trained: Tensors, own: dict[str, str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The adapter's settings and tensors for one part of the model. The matrices outside it have only their shapes.

    A start such as PiSSA's takes something out of the base's weights. So it can be made only where those are.
    """
    state = {
        name: tensor.load() if name in own or len(tensor.shape) < 2 else torch.empty(tensor.shape, device="meta")
        for name, tensor in trained.items()
    }
    targets = {place.partition(".lora_")[0] for place in own.values() if ".lora_" in place}
    if settings["peft_type"] != "LORA":
        return settings, state
    if not targets or settings.get("init_lora_weights", True) in _STARTS_BESIDE_THE_BASE:
        return settings | {"init_lora_weights": True}, state
    if len(own) == len(trained):
        return settings, state
    chosen = {"target_modules": sorted(targets), "layers_to_transform": None, "layers_pattern": None}
    is_elsewhere = re.compile(r"\.(lora_|base_layer\.)").search
    return settings | chosen, {name: t for name, t in state.items() if name in own or not is_elsewhere(name)}


def _check_can_merge(base: Checkpoint, adapter: Location) -> None:
    """Two settings would make PEFT import or download what the adapter names."""
    settings = read_object(adapter.folder / ADAPTER_CONFIG_FILE)
    obstacles = [key for key in ("layer_replication", "megatron_config") if settings.get(key)]
    if settings.get("target_parameters") and has_mxfp4(base.raw_config):
        obstacles.append("target_parameters")
    kind = settings.get("peft_type")
    if str(kind) not in PEFT_TYPE_TO_CONFIG_MAPPING or kind == "XLORA" or "num_virtual_tokens" in settings:
        obstacles.append(f"the type {kind!r:.40}")
    if obstacles:
        raise CheckpointError(
            f"The adapter in {adapter.name} has {' and '.join(obstacles)}, which diffattn does not merge. "
            "Merge it with PEFT's `merge_and_unload` if that can, and give the saved model."
        )


@torch.no_grad()
def _merged_by_peft(model: Any, settings: dict[str, Any], trained: dict[str, torch.Tensor]) -> Any:
    # PEFT's warnings speak of the skeleton, which has no name and few weights.
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # some starts are drawn, and a part may be merged several times
        head = model.get_output_embeddings()
        config = PEFT_TYPE_TO_CONFIG_MAPPING[settings["peft_type"]].from_peft_type(**settings)
        skips_start = settings["peft_type"] == "LORA" and isinstance(config.init_lora_weights, bool)
        adapted: Any = get_peft_model(model, config, low_cpu_mem_usage=skips_start)
        state = {name: t.to(torch.float32, copy=True) if t.is_floating_point() else t for name, t in trained.items()}
        report = set_peft_model_state_dict(adapted, state, low_cpu_mem_usage=skips_start)
        extra = [name for name in report.unexpected_keys if not _COPIES.search(name)]
        if extra:
            raise ValueError(f"there is no place for {min(extra)}")
        missing = [name for name in report.missing_keys if adapted.base_model.prefix in name]
        if missing and settings["peft_type"] in _BY_LAYER:  # the others have tensors that are shared or drawn
            raise ValueError(f"it lacks {min(missing)}")
        for name, layer in adapted.named_modules():  # to add a tensor without values would silently change nothing
            is_loaded = isinstance(layer, BaseTunerLayer) and not any(
                p.is_meta for p in layer.get_base_layer().parameters()
            )
            if is_loaded and any(p.is_meta for p in layer.parameters()):
                raise ValueError(f"its tensors for {name} have names that diffattn cannot place")
        head.weight = torch.nn.Parameter(head.weight.clone())  # or what is merged into a tied table would reach both
        return adapted.merge_and_unload()
