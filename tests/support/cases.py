"""Which families and variants each run takes. `make test` has one of each kind, and `make test-families` all."""

from itertools import cycle

import pytest

from diffattn.core.families import variants_of
from diffattn.modeling_diff.diff_families import FAMILIES
from diffattn.modeling_diff.modeling_diff import INSTALLED
from tests.support.configs import FIRST
from tests.support.tiny import ALL, SOME

QUICK = [
    ("llama", "split"),
    ("llama", "shared"),
    ("llama", "v2"),
    ("llama", "paper"),
    ("llama", "grouped"),
    ("gpt2", "split"),
]
KINDS = [
    *QUICK,
    *(("phi3", "paper"), ("gpt_neox", "shared"), ("olmo3", "split"), ("qwen3_moe", "v2"), ("gemma3", "split")),
    *(("qwen3_5", "split"), ("gemma4_text", "shared"), ("gpt_oss", "shared"), ("deepseek_v3", "v2")),
    *(("olmo3", "grouped"), ("qwen3_5", "grouped"), ("gpt_oss", "grouped")),
]


def _marks(family, is_kind, is_quick):
    lacking = pytest.mark.skipif(family not in INSTALLED, reason="this version of Transformers lacks the family")
    return [pytest.mark.families, lacking, *[pytest.mark.sweep] * (not is_kind), *[pytest.mark.slow] * (not is_quick)]


every_pair = pytest.mark.parametrize(
    ("family", "variant"),
    [
        pytest.param(name, variant, marks=_marks(name, (name, variant) in KINDS, (name, variant) in QUICK))
        for name, family in FAMILIES.items()
        for variant in variants_of(family)
    ],
)
every_family = pytest.mark.parametrize(
    "family", [pytest.param(name, marks=_marks(name, name in dict(KINDS), name in dict(QUICK))) for name in FAMILIES]
)

# For the backends: each family of format 1 with keys that are split and with keys that are shared.
_BOTH_KINDS = [*SOME, *zip(FIRST, cycle(["shared", "paper", "split", "v2", "split"]))]
each_kind_of_keys = pytest.mark.parametrize(
    ("family", "variant"),
    [pytest.param(*pair, marks=_marks(pair[0], pair in _BOTH_KINDS, pair in SOME)) for pair in ALL],
)


def usual_variant(family):
    return variants_of(FAMILIES[family])[0]
