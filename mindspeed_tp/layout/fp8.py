"""What FP8's matrix products ask of a shard's width and of a rank's tokens."""

from __future__ import annotations

from typing import NamedTuple


class Units(NamedTuple):
    """What each size must be a multiple of."""

    width: int
    own_tokens: int
    #: The gathered tokens are a width of the product for the weight's gradient.
    all_tokens: int


PER_TENSOR = Units(width=16, own_tokens=8, all_tokens=16)
#: By Megatron's names. The other recipes are refused with uneven shards.
RECIPES = {"delayed": PER_TENSOR, "tensorwise": PER_TENSOR}


def units_of(settings: object) -> Units | None:
    """For a config, or for flags. None without FP8, or with a recipe that is refused."""
    return RECIPES.get(recipe_of(settings)) if getattr(settings, "fp8", None) else None


def recipe_of(settings: object) -> str:
    recipe = getattr(settings, "fp8_recipe", None) or "delayed"
    return getattr(recipe, "value", recipe)


def padded_rows(rows: int, tokens_per_row: int, ranks: int, units: Units) -> int:
    """The fewest rows, from `rows` on, that each of `ranks` may bring to a product."""
    while (
        rows * tokens_per_row % units.own_tokens or rows * tokens_per_row * ranks % units.all_tokens
    ):
        rows += 1
    return rows
