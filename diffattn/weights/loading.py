"""What fine-tuning and evaluation share when they load a whole model."""

import gc
from importlib import metadata
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from transformers import BitsAndBytesConfig
from transformers.utils import is_bitsandbytes_available

from diffattn.errors import SettingsError
from diffattn.version import __version__

T = TypeVar("T")
_MODELS: WeakSet[Any] = WeakSet()


def default_attention(config: Any) -> str | None:
    """The backend to load a model with. `sdpa` refuses a soft cap, or ignores it in older Transformers."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def for_text_alone(config: Any, backend: str | None) -> Any:
    """The value of `attn_implementation` that leaves a wrapper's vision and audio towers to their own default."""
    parts = [key for key in config.sub_configs if getattr(config, key, None) is config.get_text_config()]
    return dict.fromkeys(["", *parts], backend) if parts and backend else backend


def require_bitsandbytes() -> None:
    if not is_bitsandbytes_available():
        raise SettingsError("4-bit weights need bitsandbytes: `pip install bitsandbytes`.")


def four_bit_options(dtype: torch.dtype) -> dict[str, Any]:
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype if torch.cuda.is_available() else torch.uint8,  # FSDP shards only floats
    )
    return {"quantization_config": config}


def keep_4bit_layout(model: Any) -> None:
    """On some CPUs, bitsandbytes repacks weights at the first pass without gradients, and cannot train after."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def watched(model: T) -> T:
    """Tell `free_memory` of a model."""
    _MODELS.add(model)
    return model


def free_memory() -> None:
    """Call this between two models. Hooks can tie one into reference cycles, and a search for those takes a second."""
    if _MODELS:
        gc.collect()
        _MODELS.clear()
    if torch.accelerator.is_available():
        torch.get_device_module().empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def library_versions() -> dict[str, str]:
    return {"diffattn": __version__} | {name: metadata.version(name) for name in ("torch", "transformers", "peft")}
