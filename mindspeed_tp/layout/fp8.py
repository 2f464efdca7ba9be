"""The alignment that FP8's GEMMs need of a shard's width and of a rank's number of tokens."""

from __future__ import annotations

from typing import NamedTuple


class Units(NamedTuple):
    """What each size must be a multiple of."""

    width: int
    own_tokens: int
    #: The gathered tokens are the inner dimension of the GEMM for the weight's gradient.
    all_tokens: int


PER_TENSOR = Units(width=16, own_tokens=8, all_tokens=16)
#: The supported values of Megatron's `fp8_recipe`. The others are refused with uneven shards.
RECIPES = {"delayed": PER_TENSOR, "tensorwise": PER_TENSOR}


def units_of(settings: object) -> Units | None:
    """Returns the units for a config or flags. None without FP8, or with an unsupported recipe."""
    return RECIPES.get(recipe_of(settings)) if getattr(settings, "fp8", None) else None


def recipe_of(settings: object) -> str:
    recipe = getattr(settings, "fp8_recipe", None) or "delayed"
    return getattr(recipe, "value", recipe)


def padded_rows(rows: int, tokens_per_row: int, ranks: int, units: Units) -> int:
    """Pads a rank's `rows` until its own tokens and the gathered ones are multiples of `units`."""
    while (
        rows * tokens_per_row % units.own_tokens or rows * tokens_per_row * ranks % units.all_tokens
    ):
        rows += 1
    return rows
