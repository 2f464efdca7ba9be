"""The environment variables that mindspeed-tp reads, and its logger."""

import logging
import math
import os
from collections.abc import Collection
from contextlib import suppress
from functools import cache

DEVICE = "MINDSPEED_TP_DEVICE"
FORCE = "MINDSPEED_TP_FORCE"
COLLECTIVES = "MINDSPEED_TP_COLLECTIVES"
SHARE = "MINDSPEED_TP_SHARE"
SHARED_GPU = "MINDSPEED_TP_SHARED_GPU"
WEIGHTS = "MINDSPEED_TP_WEIGHTS"
#: `run --elastic` passes its options in the first. Its agent names a file for a rank to fill.
ELASTIC, FACTS_FILE = "MINDSPEED_TP_ELASTIC", "MINDSPEED_TP_FACTS_FILE"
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
#: The fastest rank's speed. Speeds are whole numbers, so that all ranks plan alike.
TOP_SPEED = 3000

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
    if speeds():  # It would even out what the weights have made unequal.
        return False
    value = os.environ.get(SHARE, "").strip().lower()
    if value in ("", "0", "1", "false", "true"):
        return _is_on(SHARE) if value else None
    with suppress(ValueError, OverflowError):
        cost = tuple(math.floor(float(number)) for number in value.split(","))
        if len(cost) == 4 and min(cost) >= 0:
            return cost
    raise ValueError(
        f"{SHARE}={os.environ[SHARE]!r} is not valid. Set it to 0, to 1, or to the four numbers "
        "that `mindspeed-tp doctor --ranks N` prints, or unset it."
    )


def speeds() -> tuple[int, ...]:
    """Returns each tensor-parallel rank's speed from the user's weights, or () if none are set."""
    return parse_weights(os.environ.get(WEIGHTS, ""))


@cache
def parse_weights(text: str) -> tuple[int, ...]:
    """Scales weights such as "2,1" to `TOP_SPEED`. Equal weights mean the same as none."""
    if not text.strip():
        return ()
    with suppress(ValueError):
        weights = [float(word) for word in text.split(",")]
        if all(0 < each < math.inf for each in weights) and max(weights) <= 100 * min(weights):
            scaled = tuple(round(each / max(weights) * TOP_SPEED) for each in weights)
            return scaled if len(set(scaled)) > 1 else ()
    raise ValueError(
        f"{WEIGHTS}={text!r} is not valid. Give one positive number for each tensor-parallel "
        "rank, with commas between them and none over 100 times another, as in 2,1. "
        "`mindspeed-tp doctor --ranks N` measures them."
    )


def speeds_on(ranks: int) -> tuple[int, ...]:
    """Like `speeds`, but raises unless they suit a tensor-parallel size. One rank ignores them."""
    found, text = speeds(), os.environ.get(WEIGHTS, "").strip()
    if text and ranks not in (1, count := text.count(",") + 1):
        raise ValueError(
            f"{WEIGHTS}={text!r} has {count} weights, but the tensor-parallel size is {ranks}. "
            "Give one for each rank of a group; all groups take the same."
        )
    return found if ranks > 1 else ()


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
