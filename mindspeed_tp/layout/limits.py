"""Checks a model's sizes. The upper limits lie far above real models, and keep planning fast."""

from __future__ import annotations

from mindspeed_tp.errors import UnsupportedError

MAX_HEADS = 1024
MAX_LAYERS = 10_000
#: A tensor- or expert-parallel size.
MAX_RANKS = 1024
#: The ranks that a command starts by itself, all on one machine.
MAX_LOCAL_RANKS = 128
#: Any other size: a width, a vocabulary or a sequence length.
MAX_WIDTH = 2**32


def require_at_most(limit: int, size: int, name: str) -> None:
    """Raises if `size` is above `limit`. `name` is the flag or config key that has set it."""
    if size > limit:
        raise UnsupportedError(
            f"{name} is {size:,}, above mindspeed-tp's limit of {limit:,}. "
            "Check it for a typing error, or use a smaller one."
        )


def require_one_per_rank(count: int, what: str, ranks: int) -> None:
    if count < ranks:
        raise UnsupportedError(
            f"Cannot split {count} {what} over {ranks} tensor-parallel ranks: each rank needs at "
            f"least one. Use a tensor-parallel size of at most {count}, and give the other "
            "devices to data or pipeline parallelism."
        )


def check_experts(experts: int, ranks: int) -> None:
    if experts < ranks:
        raise UnsupportedError(
            f"Cannot split {experts} experts over {ranks} expert-parallel ranks: each rank needs "
            f"at least one. Use an expert-parallel size of at most {experts}, and give the other "
            "devices to the experts' tensor parallelism."
        )


def check_heads(heads: int, groups: int) -> None:
    if groups < 1 or heads % groups:
        raise UnsupportedError(
            f"{heads} attention heads do not form {groups} equal KV groups. "
            f"Set num_query_groups to a divisor of {heads}."
        )
