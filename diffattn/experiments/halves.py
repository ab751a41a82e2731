"""Half of the held-out examples choose the learning rates, and the other half give the verdict."""

from collections.abc import Iterable
from pathlib import Path

from diffattn.data.encoding import Example
from diffattn.data.packing import Packs, PackWriter
from diffattn.errors import DataError
from diffattn.finetuning.recipe import Recipe


def write_halves(examples: Iterable[Example], recipe: Recipe, folder: Path) -> tuple[Packs, Packs]:
    """The validation half, and the test half. Copies of an example land on one side."""
    sides: dict[int, int] = {}
    paths = (folder / "validation.tokens", folder / "test.tokens")
    with (
        PackWriter(paths[0], recipe.pack_len, recipe.pack) as validation,
        PackWriter(paths[1], recipe.pack_len, recipe.pack) as test,
    ):
        for example in examples:
            (test if sides.setdefault(hash(tuple(example.ids)), len(sides) % 2) else validation).add(example)
    if len(sides) < 2:
        raise DataError(
            f"Comparing models takes at least 2 held-out examples that are not in the training data, and there "
            f"{'is 1' if sides else 'are none'}. Give more data, a lower --seq-len, or --eval-data."
        )
    return Packs(paths[0]), Packs(paths[1])
