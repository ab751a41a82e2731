"""vLLM's Transformers backend, taught to give a converted layer its paged attention. Only vLLM imports this file."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from vllm.lora.utils import get_adapter_absolute_path
from vllm.model_executor.layers.linear import ColumnParallelLinear, MergedColumnParallelLinear
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.models import transformers as backend
from vllm.model_executor.models.transformers.fusers import AttentionFuser
from vllm.model_executor.models.utils import WeightsMapper
from vllm.model_executor.utils import set_weight_attrs

from diffattn.core.compat import route_vllm_adapters
from diffattn.modeling_diff.diff_attention import DiffAttention
from diffattn.modeling_diff.diff_mix import MIX_NAME, GainMix
from diffattn.serving.vllm_adapters import INPUTS, OUTPUTS, PROJECTION, MixByRequest, as_plain_lora
from diffattn.serving.vllm_attention import PROJECTIONS, Paged, paged_class

_WIDEST_KEYS = 256


class _Differential(backend.CausalMixin):
    def _create_attention_instances(self, *args: Any, **kwargs: Any) -> None:
        """vLLM finds a layer's attention by reading its `forward`, so it is shown the family's own."""
        layers: dict[str, Any] = {name: one for name, one in self.named_modules() if isinstance(one, DiffAttention)}
        for name, module in layers.items():
            module.__class__ = paged_class(module.__class__)
            self.attention_fusers[module.layer_idx] = name, AttentionFuser.match(None, object.__new__(module.stock))
            self._divide(module.diff_mix)
            self._merge_projections(name, module)
            if self.vllm_config.lora_config and isinstance(module.diff_mix, GainMix):
                self._mix_by_request(name, module)
        if self.vllm_config.lora_config:
            route_vllm_adapters(_load_adapter)
        super()._create_attention_instances(*args, **kwargs)

    def _mix_by_request(self, prefix: str, module: Any) -> None:
        name, outputs = f"{prefix}.{MIX_NAME}.{PROJECTION}", OUTPUTS * module.heads.count
        module.diff_mix.__class__ = MixByRequest
        module.diff_mix.of_request = ColumnParallelLinear(INPUTS, outputs, bias=False, prefix=name, return_bias=False)
        module.diff_mix.of_request.weight.data.zero_()

    def load_weights(self, weights: Any) -> set[str]:
        """vLLM asks for every weight, and no file holds those zeros."""
        return super().load_weights(weights) | {name for name, _ in self.named_parameters() if PROJECTION in name}

    def _get_attn_cls(self) -> Any:
        usual = super()._get_attn_cls()
        modules = {f"{name}.attn": self.get_submodule(name) for name, _ in self.attention_fusers.values()}
        wide = self._backend_for_wide_keys(list(modules.values()))

        def build(prefix: str, **options: Any) -> Any:
            module = next(module for name, module in modules.items() if prefix.endswith(name))
            if isinstance(module, Paged):
                module.joins_keys = wide is not None
                options |= module.paged_shape(options["num_heads"], options["num_kv_heads"]) | {"attn_backend": wide}
            return usual(prefix=prefix, **options)

        return build

    def _backend_for_wide_keys(self, modules: list[Any]) -> Any:
        """If the user names one. Pages of 1.5× cannot share a pool with plain ones, so all layers need two keys."""
        if not all(
            getattr(module, "splits_keys", False) and 2 * module.heads.size <= _WIDEST_KEYS for module in modules
        ):
            return None
        chosen = self.vllm_config.attention_config.backend
        if chosen is None or not chosen.name.endswith("_DIFFKV"):
            return None
        chosen.get_class().set_head_size_v(modules[0].heads.size)
        return chosen.get_class()

    def _merge_projections(self, prefix: str, module: Any) -> None:
        """One product, as vLLM makes for a plain layer. Quantizers and adapters look for the parts by name."""
        if module.heads.family.fused or self.quant_config or self.vllm_config.lora_config:
            return
        names = [*PROJECTIONS, *(f"twin.{name}" for name, _ in module.twin.named_children())]
        parts = [module.get_submodule(name) for name in names]
        if len({part.bias is None for part in parts}) > 1:
            return
        sizes, merged = [part.output_size for part in parts], f"{prefix}.projections"
        module.projections = MergedColumnParallelLinear(
            parts[0].input_size, sizes, bias=parts[0].bias is not None, prefix=merged, return_bias=False
        )
        module.widths = {name: size // self.tp_group.world_size for name, size in zip(names, sizes, strict=True)}
        for name in (*PROJECTIONS, "twin"):
            delattr(module, name)
        shards = {f"{prefix}.{name}": (merged, index) for index, name in enumerate(names)}
        self.hf_to_vllm_mapper |= WeightsMapper(orig_to_new_stacked=shards)

    def _divide(self, mix: Any) -> None:
        """Each rank holds the rows of its own heads, in fp32. The vectors of the paper's λ stay whole."""
        for name, whole in list(mix.named_parameters(recurse=False)):
            shape = (len(whole) // self.tp_group.world_size, *whole.shape[1:])
            own = torch.nn.Parameter(torch.empty(shape, dtype=torch.float32, device=self.device_config.device), False)
            set_weight_attrs(own, {"weight_loader": sharded_weight_loader(0)})
            setattr(mix, name, own)


def _load_adapter(usual: Any, request: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        plain = copy.copy(request)
        plain.lora_path = str(as_plain_lora(Path(get_adapter_absolute_path(request.lora_path)), Path(folder)))
        return usual(plain)


class DiffAttnForCausalLM(_Differential):
    def __new__(cls, *, vllm_config: Any, prefix: str = "") -> Any:
        """A class's name does not tell whether it has experts."""
        return super().__new__(_WithExperts if vllm_config.model_config.is_moe else cls)


class _WithExperts(backend.TransformersMoEForCausalLM, DiffAttnForCausalLM): ...


class DiffAttnMultiModalForCausalLM(backend.TransformersMultiModalForCausalLM, _Differential): ...
