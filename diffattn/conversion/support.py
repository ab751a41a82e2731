"""What each family can do."""

from diffattn.core.families import variants_of
from diffattn.modeling_diff.diff_families import FAMILIES
from diffattn.modeling_diff.modeling_diff import INSTALLED


def support_table() -> list[list[str]]:
    """A header, and a row for each family."""
    rows = [["model_type", "variants", "exports", "packs examples", "sees images", ""]]
    for name, family in FAMILIES.items():
        variants = "all" if family.splits_keys else ", ".join(variants_of(family))
        abilities = ["yes" if able else "no" for able in (family.folds, family.packs, family.images)]
        rows.append([name, variants, *abilities, "" if name in INSTALLED else "needs a later Transformers"])
    return rows
