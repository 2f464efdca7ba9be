"""The environment variables that mindspeed-tp reads, and its logger."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from math import floor

DEVICE = "MINDSPEED_TP_DEVICE"
FORCE = "MINDSPEED_TP_FORCE"
COLLECTIVES = "MINDSPEED_TP_COLLECTIVES"
SHARE = "MINDSPEED_TP_SHARE"
SHARED_GPU = "MINDSPEED_TP_SHARED_GPU"
PLAIN = "MINDSPEED_TP_PLAIN"
KERNELS = (
    "packed-attention",
    "rmsnorm",
    "swiglu",
    "rope",
    "experts",
    "weight-gradients",
    "adamw",
    "gradient-norm",
)

logger = logging.getLogger("mindspeed_tp")


def choice(variable: str, choices: Collection[str]) -> str | None:
    """Returns the variable's value, or None if it is unset or empty. It must be in `choices`."""
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in choices:
        raise ValueError(
            f"{variable}={os.environ[variable]!r} is not valid. "
            f"Set it to one of {', '.join(choices)}, or unset it."
        )
    return value or None


def forced() -> bool:
    """Whether models whose sizes divide by the TP size also get the unaligned layers."""
    return _is_on(FORCE)


def load_balancing() -> bool | tuple[int, ...] | None:
    """Returns whether attention load balancing is forced on or off, or its cost, or else None."""
    value = os.environ.get(SHARE, "").strip().lower()
    if value in ("", "0", "1", "false", "true"):
        return _is_on(SHARE) if value else None
    with suppress(ValueError, OverflowError):
        cost = tuple(floor(float(number)) for number in value.split(","))
        if len(cost) == 4 and min(cost) >= 0:
            return cost
    raise ValueError(
        f"{SHARE}={os.environ[SHARE]!r} is not valid. Set it to 0, to 1, or to the four numbers "
        "that `mindspeed-tp doctor --ranks N` prints, or unset it."
    )


def plain_kernels() -> set[str]:
    """Returns the operations whose fused kernel the user has turned off."""
    names = set(os.environ.get(PLAIN, "").lower().replace(",", " ").split())
    if unknown := sorted(names.difference(KERNELS)):
        raise ValueError(f"{PLAIN} names {unknown[0]!r}. Choose among {', '.join(KERNELS)}.")
    return names


def _is_on(variable: str) -> bool:
    return choice(variable, ("0", "1", "false", "true")) in ("1", "true")


def is_first_rank() -> bool:
    """Whether this process is global rank 0. It works before the process group exists."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def warn_once_per_job(message: str) -> None:
    if is_first_rank():
        logger.warning(message)


#: The same, for a line that every layer or every config would otherwise repeat.
warn_without_repeating = cache(warn_once_per_job)
