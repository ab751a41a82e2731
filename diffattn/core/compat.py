"""Every use of a private part of Transformers, PEFT or Accelerate, and every difference between their versions.

Each name is looked up through `private`, so a release that drops one causes an error that names it. Without that, an
override would silently stop being called. The model code cannot import this file, and guards its own few cases.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, partialmethod
from importlib import import_module, metadata
from importlib.util import find_spec
from inspect import signature
from threading import get_ident
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env, patch_environment
from transformers import CONFIG_MAPPING, LlamaModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import is_kernels_available

from diffattn.errors import DiffAttnError
from diffattn.modeling_diff.diff_attention import BACKEND, View

# Transformers renamed the argument. Before that, `cache` meant something else, so only one name may be used.
CACHE_ARGUMENT = "cache" if "cache" in signature(LlamaModel.forward).parameters else "past_key_values"
_PEFT_CONVERSION = "peft.utils.transformers_weight_conversion"


def private(owner: Any, name: str) -> Any:
    """`owner` is an object, or the name of a module."""
    try:
        return getattr(import_module(owner) if isinstance(owner, str) else owner, name)
    except (AttributeError, ImportError) as error:
        versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("transformers", "peft", "accelerate"))
        raise DiffAttnError(
            f"diffattn relies on `{name}`, which it cannot find in {versions}. "
            "Upgrade diffattn, or install the versions in its requirements/pinned.txt."
        ) from error


@contextmanager
def _replaced(owner: Any, **changes: Any) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name] for name in changes if name in attributes}
    attributes.update(changes)
    try:
        yield
    finally:
        for name in changes.keys() - before.keys():
            del attributes[name]
        attributes.update(before)


def register_configs_on_demand(find: Callable[[str], Any]) -> None:
    """`AutoConfig` asks `find` for a `model_type` that it lacks. To register all would import hundreds of files.

    If Transformers drops its table, only the families that are not listed are lost.
    """

    class OnDemand(dict):
        def __contains__(self, key: object) -> bool:
            return super().__contains__(key) or (isinstance(key, str) and find(key) is not None)

    if hasattr(CONFIG_MAPPING, "_extra_content"):
        CONFIG_MAPPING._extra_content = OnDemand(CONFIG_MAPPING._extra_content)


def keep_default_lora_targets(config_class: type) -> None:
    """For a model with experts, PEFT 0.22 turns "no targets given" into "no targets". Spare models of this config."""

    def convert(usual: Any, peft_config: Any, model: Any) -> None:
        uses_defaults = peft_config.target_modules is None and not peft_config.target_parameters
        if not (uses_defaults and isinstance(model.config, config_class)):
            usual(peft_config, model)

    module = vars(import_module(_PEFT_CONVERSION)) if find_spec(_PEFT_CONVERSION) else {}
    if "_convert_peft_config_moe" in module:  # the fault goes away with the function
        module["_convert_peft_config_moe"] = partial(convert, module["_convert_peft_config_moe"])


@contextmanager
def unsharded() -> Iterator[None]:
    """Within this block a rank can build or load a whole model by itself.

    Otherwise ZeRO-3 would make all ranks do so together, and under FSDP only the first would read the weights.
    """
    module = import_module("transformers.integrations.deepspeed")
    private(module, "_hf_deepspeed_config_weak_ref")
    without_zero3 = _replaced(module, _hf_deepspeed_config_weak_ref=None)
    with without_zero3, patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        yield


def scattering_shards() -> AbstractContextManager[None]:
    """Under FSDP2, each rank is sent its own shards alone.

    Accelerate would first send every tensor whole to every rank, and before 1.16 it fails on a stored buffer.
    """
    module = import_module("accelerate.utils.fsdp_utils")
    private(module, "fsdp2_load_full_state_dict")
    return _replaced(module, fsdp2_load_full_state_dict=_scatter)


def _scatter(accelerator: Any, model: Any, state: dict[str, Any], cpu_offload: bool = False) -> None:
    from torch.distributed.tensor import DTensor, distribute_tensor

    def own_part(name: str, meta: torch.Tensor) -> torch.Tensor:
        if accelerator.is_main_process:
            whole = state[name].to(accelerator.device, meta.dtype).contiguous()
        else:
            whole = torch.empty(meta.shape, dtype=meta.dtype, device=accelerator.device)
        if isinstance(meta, DTensor):
            shard = distribute_tensor(whole, meta.device_mesh, meta.placements)
            return shard.cpu() if cpu_offload else shard
        torch.distributed.broadcast(whole, src=0)
        return whole

    blanks = model.state_dict(keep_vars=True)
    names = {id(meta): name for name, meta in blanks.items()}  # tied weights are sent once
    parts = {key: own_part(name, blanks[name]) for key, name in names.items()}
    model.load_state_dict({name: parts[id(meta)] for name, meta in blanks.items()}, assign=True)


def load_weights(model: Any, state: dict[str, Any], device: str) -> Any:
    """Load tensors named as in a checkpoint, fusing experts as `from_pretrained` does. Returns the loader's report."""
    rules = private("transformers.conversion_mapping", "get_model_conversion_mapping")(model)
    settings = private("transformers.modeling_utils", "LoadStateDictConfig")(
        dtype=model.config.dtype, dtype_plan=_kept_in_fp32(model), device_map={"": device}, weight_mapping=rules
    )
    return private("transformers.core_model_loading", "convert_and_load_state_dict_in_model")(model, state, settings)[0]


def _kept_in_fp32(model: Any) -> dict[str, torch.dtype]:
    return private(model, "_get_dtype_plan")(model.config.dtype)


def dtypes_on_loading(model: Any, names: Sequence[str]) -> list[torch.dtype]:
    """What `from_pretrained` makes of a file's floating-point tensors, if it is asked for the dtype of `model`."""
    state = model.state_dict()
    kept = [pattern.replace("*", ".*") for pattern in _kept_in_fp32(model)]

    def dtype_of(name: str) -> torch.dtype:
        if any(re.search(pattern, name) for pattern in kept):
            return torch.float32
        return state[name].dtype if name in state else model.config.dtype

    return [dtype_of(name) for name in renamed(model, names)]


def renamed(model: Any, names: Iterable[str]) -> list[str]:
    """The names that `from_pretrained` would give to a file's tensors, before it fuses any."""
    loader = "transformers.core_model_loading"
    state = model.state_dict()
    rules = private("transformers.conversion_mapping", "get_model_conversion_mapping")(model)
    rules = [rule for rule in rules if isinstance(rule, private(loader, "WeightRenaming"))]
    rename = private(loader, "rename_source_key")
    return [name if name in state else rename(name, rules, [], model.base_model_prefix, state)[0] for name in names]


def as_stored(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `load_weights`: a model's tensors under the names and shapes that a checkpoint has."""
    rules = private("transformers.conversion_mapping", "get_model_conversion_mapping")
    model._weight_conversions = rules(model, add_legacy=False)
    return private("transformers.core_model_loading", "revert_weight_conversion")(model, state)


def become(model: Any, template: Any) -> None:
    """Give a loaded model the class of `template`, and what that class works out when it is built."""
    model.__class__ = type(template)
    for name in ("_keep_in_fp32_modules_strict", "_tp_plan"):
        setattr(model, name, private(template, name))


def supports_flash(model: Any) -> bool:
    """Whether the flash-attn package will do. Attention sinks need a kernel from the Hub."""
    has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
    return private(model, "_supports_flash_attn") and not has_sinks


def supports_sdpa(model: Any) -> bool:
    return private(model, "_supports_sdpa")


def attention_backend(model: Any) -> str:
    return private(model.config.get_text_config(), "_attn_implementation")


@contextmanager
def using_backend(model: Any, name: str) -> Iterator[None]:
    """Only this thread gets the backend. Unlike `set_attn_implementation`, this cannot decline with a warning."""
    config = model.config.get_text_config()
    thread = get_ident()
    usual = type(config)
    own = private(usual, "_attn_implementation")
    chosen = property(lambda self: name if get_ident() == thread else own.fget(self), own.fset)
    config.__class__ = type(usual.__name__, (usual,), {"_attn_implementation": chosen, "__module__": usual.__module__})
    try:
        yield
    finally:
        config.__class__ = usual


@contextmanager
def routed(attention: Any, change: Any) -> Iterator[None]:
    """Pass what the backend returns to a stock attention module through `change`."""
    usual = attention.config
    eager = import_module(type(attention).__module__).eager_attention_forward

    def attend(*args: Any, **options: Any) -> Any:
        backend = ALL_ATTENTION_FUNCTIONS.get_interface(private(usual, "_attn_implementation"), eager)
        output, maps = backend(View(attention, {"config": usual, "attend": inner}), *args, **options)
        return change(output), maps

    inner = vars(attention).get("attend")  # of an enclosing block
    with _replaced(attention, config=View(usual, {"_attn_implementation": BACKEND}), attend=attend):
        yield


def enable_checkpointing(model: Any) -> None:
    """Later versions renamed the method. The reentrant kind would leave adapters without gradients."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def use_one_gpu(arguments: Any) -> None:
    private(arguments, "_n_gpu")
    arguments._n_gpu = 1


def route_uploads(model_class: Any, upload: Any) -> None:
    """Let `model.push_to_hub` commit through `upload(usual, model, folder, repo_id, timestamps, **options)`."""

    def push_to_hub(model: Any, *args: Any, **kwargs: Any) -> Any:
        private(super(model_class, model), "_upload_modified_files")
        return super(model_class, model).push_to_hub(*args, **kwargs)

    def commit(model: Any, *args: Any, **kwargs: Any) -> Any:
        return upload(super(model_class, model)._upload_modified_files, model, *args, **kwargs)

    model_class.push_to_hub = push_to_hub
    model_class._upload_modified_files = commit


@cache
def route_vllm_adapters(load: Callable[[Any, Any], Any]) -> None:
    """Let vLLM read each adapter through `load(usual, request)`. A process of vLLM serves only one model."""
    manager = private("vllm.lora.worker_manager", "WorkerLoRAManager")
    usual = private(manager, "_load_adapter")
    manager._load_adapter = lambda self, request: load(partial(usual, self), request)


def redirect_server(folder: str) -> None:
    """Make Transformers' server load from `folder`, while its clients go on using the name that it was given."""
    module = import_module("transformers.cli.serving.model_manager")
    if hasattr(module, "ModelLoader"):
        loader = module.ModelLoader
        methods = ["load_config", "load_processor", "_load_model"]
    else:  # in older versions the manager loads, and wants a revision even for a folder
        loader = private(module, "ModelManager")
        methods = ["_load_processor", "_load_model"]
        folder += "@main"

    def load(self: Any, usual: Any, name: str, *args: Any, **options: Any) -> Any:
        return usual(self, folder, *args, **options)

    for method in methods:
        setattr(loader, method, partialmethod(load, private(loader, method)))


class TrainerHooks:
    """A mixin that goes before `Trainer`, and offers hooks at the places where callbacks have none.

    No callback sees the gradient's norm before the update, or can catch a failed save.
    """

    # `save` is a function that writes a checkpoint as `Trainer` does.
    check_update: Any  # called with the gradient's norm and `save`, just before each update
    write_checkpoint: Any  # called with `save`, in its place

    def __init_subclass__(cls) -> None:
        for name in ("_clip_grad_norm", "_save_checkpoint", "_issue_warnings_after_load"):
            private(super(), name)

    def _clip_grad_norm(self, model: Any) -> Any:
        norm = private(super(), "_clip_grad_norm")(model)
        self.check_update(norm, partial(private(super(), "_save_checkpoint"), model, None))
        return norm

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.write_checkpoint(partial(private(super(), "_save_checkpoint"), model, trial))

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Frozen tensors are missing from a checkpoint on purpose."""


@cache
def hub_flash_attention() -> str | None:
    """The name of the Hub's FlashAttention kernel, if it is in the cache or can be fetched for this card."""
    if not (torch.cuda.is_available() and is_kernels_available()) or not parse_flag_from_env("USE_HUB_KERNELS", True):
        return None
    module = "transformers.modeling_flash_attention_utils"
    try:
        name = private(module, "FLASH_ATTN_KERNEL_FALLBACK")["flash_attention_2"]
        private(module, "lazy_import_flash_attention")(name)
    except Exception:  # no network, or no build for this card and this torch
        return None
    return name


def response_template_of(source_type: str) -> dict[str, Any] | None:
    """The one by which Transformers' server finds the thoughts and tool calls of a family, if it has one."""
    try:
        fallbacks = private("transformers.cli.serving.utils", "_RESPONSE_TEMPLATE_FALLBACKS")
    except DiffAttnError:
        return None
    return next((template for types, template in fallbacks.items() if source_type in types), None)
