"""The settings that a differential model adds to its family's config."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from .diff_families import family_of, source_type
from .diff_mix import VARIANTS, Variant

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as ConfigBase
else:
    ConfigBase = object

FORMAT_VERSION = 1


@dataclass(kw_only=True, repr=False, eq=False)
class DiffConfig(ConfigBase):
    """Mixin that goes before a family's own config class.

    Args:
        diff_variant: `"split"`, `"shared"`, `"v2"`, `"paper"` or `"grouped"`.
        diff_layers: The differential layers, counted from 0. `None` means all; the others stay plain.
        diff_lambda_init: λ at the start: a number strictly between 0 and 1, or `"paper"` for the paper's schedule
            by depth. `None` takes the variant's default. `v2` and `grouped` have no such setting.
        diff_format_version: The version of the checkpoint layout.
    """

    diff_variant: str = "split"
    diff_layers: list[int] | None = None
    diff_lambda_init: float | str | None = None
    diff_format_version: int = FORMAT_VERSION

    # Makes every `save_pretrained` copy the modeling files, so that the folder loads without the package.
    _auto_class: ClassVar[str] = "AutoConfig"
    model_classes: ClassVar[Callable[[], dict[str, Any]]]  # by the name of their Auto class

    def __post_init__(self, **kwargs: Any) -> None:
        # First, because a later format may hold other fields that the family's own checks would trip over.
        self._check_format_version()
        # A config made from `source_config.to_dict()` must not keep the source's identity.
        kwargs.pop("model_type", None)
        super().__post_init__(**kwargs)
        self.auto_map = self.remote_auto_map()
        self.check_diff_settings()
        if self.diff_lambda_init is None:
            self.diff_lambda_init = self.variant.default_lambda_init
        self.validate()

    @classmethod
    def get_config_dict(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> tuple[dict, dict]:
        config, unused = super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        if config and config.get("model_type") != cls.model_type:
            # Transformers would only warn, and leave the second group random.
            raise ValueError(
                f"`model_type` of {pretrained_model_name_or_path} is {config.get('model_type')!r}, not "
                f"{cls.model_type!r}. Run `convert-to-diff` on a plain checkpoint first."
            )
        return config, unused

    @classmethod
    def is_custom_code(cls) -> bool:
        return False  # or Transformers 5.17 would rename the layer types, which the family's own code reads

    @classmethod
    def remote_auto_map(cls) -> dict[str, str]:
        classes = {"AutoConfig": cls, **cls.model_classes()}
        return {auto: f"{c.__module__.rpartition('.')[2]}.{c.__name__}" for auto, c in classes.items()}

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.diff_variant]

    @property
    def differential_layers(self) -> list[int]:
        """The chosen layers. In a hybrid model, only those of them that have attention are converted."""
        return sorted(range(self.get_text_config().num_hidden_layers) if self.diff_layers is None else self.diff_layers)

    def lambda_init_of(self, layer_idx: int) -> float:
        setting = self.diff_lambda_init or self.variant.default_lambda_init
        if setting == "paper":
            return paper_lambda_init(layer_idx)
        return 0.5 if setting is None else float(setting)  # as for v2, and for grouped from scratch

    def check_diff_settings(self) -> None:
        """Raise a `ValueError` that names the field. Models call it too: `from_pretrained` sets overrides late."""
        self._check_format_version()
        if not isinstance(self.diff_variant, str) or self.diff_variant not in VARIANTS:
            raise ValueError(f"`diff_variant` must be one of {', '.join(VARIANTS)}, not {self.diff_variant!r}.")

        if not family_of(self).splits_keys and self.variant.splits_keys:
            raise ValueError(
                f"`diff_variant` {self.diff_variant} needs a second set of keys, and {source_type(self)} has no "
                "projection that is known to make its keys alone. Use shared, v2 or grouped."
            )

        text = self.get_text_config()
        layers = self.diff_layers
        depth = text.num_hidden_layers
        if layers is not None and not (
            isinstance(layers, list | tuple)
            and all(type(i) is int and 0 <= i < depth for i in layers)
            and 0 < len(layers) == len(set(layers))
        ):
            raise ValueError(f"`diff_layers` must list different layers from 0 to {depth - 1}, not {layers!r}.")

        start = self.diff_lambda_init
        if start is not None and self.variant.default_lambda_init is None:
            raise ValueError(f"`diff_lambda_init` cannot be set for {self.diff_variant}, which has one exact start.")
        if not (start is None or start == "paper" or (isinstance(start, float) and 0 < start < 1)):
            raise ValueError(f"`diff_lambda_init` must be 'paper' or a number strictly between 0 and 1, not {start!r}.")

        heads = text.num_attention_heads
        kv_heads = vars(text).get("num_key_value_heads")
        if kv_heads is not None and (kv_heads < 1 or heads % kv_heads):
            raise ValueError(f"`num_key_value_heads` ({kv_heads}) must divide `num_attention_heads` ({heads}).")

    def _check_format_version(self) -> None:
        version = self.diff_format_version
        if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
            raise ValueError(
                f"`diff_format_version` is {version!r}, and this code reads formats up to {FORMAT_VERSION}. "
                "Upgrade diffattn."
            )

    def to_dict(self) -> dict[str, Any]:
        config = super().to_dict()
        if config.get("architectures"):
            config["architectures"] = [architecture_alias(name) for name in config["architectures"]]
        return config


def paper_lambda_init(layer_idx: int) -> float:
    return 0.8 - 0.6 * math.exp(-0.3 * layer_idx)


def architecture_alias(class_name: str) -> str:
    """`DiffLlamaForCausalLM` -> `DiffAttnLlamaForCausalLM`.

    Tools look `architectures[0]` up in `transformers`, which has an unrelated `DiffLlamaForCausalLM`.
    """
    return "DiffAttn" + class_name.removeprefix("DiffAttn").removeprefix("Diff")
