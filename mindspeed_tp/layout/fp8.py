"""The alignment that FP8's GEMMs need of a shard's width and of a rank's number of tokens."""

from __future__ import annotations

from typing import NamedTuple


class Units(NamedTuple):
    """What each size must be a multiple of."""

    width: int
    own_tokens: int
    #: The gathered tokens are the inner dimension of the GEMM for the weight's gradient.
    all_tokens: int
    #: The side of a block that has one scale, if the GEMMs also take a part of one. Shards keep
    #: whole blocks where they can, and a rank's tokens must fill them before they are gathered.
    block: int = 1


PER_TENSOR = Units(width=16, own_tokens=8, all_tokens=16)
#: The supported values of Megatron's `fp8_recipe`. The others are refused with uneven shards.
RECIPES = {
    "delayed": PER_TENSOR,
    "tensorwise": PER_TENSOR,
    "blockwise": PER_TENSOR._replace(block=128),
    "mxfp8": Units(width=32, own_tokens=32, all_tokens=32),
}


def units_of(settings: object) -> Units | None:
    """Returns the units for a config or flags. None without FP8, or with an unsupported recipe."""
    return RECIPES.get(recipe_of(settings)) if getattr(settings, "fp8", None) else None


def recipe_of(settings: object) -> str:
    recipe = getattr(settings, "fp8_recipe", None) or "delayed"
    return getattr(recipe, "value", recipe)


def is_in_attention(config: object) -> bool:
    return bool(getattr(config, "fp8", None) and getattr(config, "fp8_dot_product_attention", 0))


def padded_rows(rows: int, tokens_per_row: int, ranks: int, units: Units) -> int:
    """Pads a rank's `rows` until its own tokens, and those of all `ranks`, fit `units`."""
    own_tokens = max(units.own_tokens, units.block) if ranks > 1 else units.own_tokens
    while rows * tokens_per_row % own_tokens or rows * tokens_per_row * ranks % units.all_tokens:
        rows += 1
    return rows
