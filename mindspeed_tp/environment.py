"""The environment variables that mindspeed-tp reads."""

import logging
import os
from collections.abc import Collection

DEVICE = "MINDSPEED_TP_DEVICE"
FORCE = "MINDSPEED_TP_FORCE"
COLLECTIVES = "MINDSPEED_TP_COLLECTIVES"
SHARE = "MINDSPEED_TP_SHARE"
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
    """The variable's value, or None where it is unset or empty."""
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in choices:
        raise ValueError(
            f"{variable}={os.environ[variable]!r} is not valid. "
            f"Set it to one of {', '.join(choices)}, or unset it."
        )
    return value or None


def forced() -> bool:
    """Whether shapes that divide get the unaligned layers too."""
    return _is_on(FORCE)


def load_balancing() -> bool | None:
    """Whether ranks always share attention's work, or never. None leaves it to the price."""
    return _is_on(SHARE) if os.environ.get(SHARE, "").strip() else None


def plain_kernels() -> set[str]:
    """The jobs that are to do without their fused kernel."""
    names = set(os.environ.get(PLAIN, "").lower().replace(",", " ").split())
    if unknown := sorted(names.difference(KERNELS)):
        raise ValueError(f"{PLAIN} names {unknown[0]!r}. Choose among {', '.join(KERNELS)}.")
    return names


def _is_on(variable: str) -> bool:
    return choice(variable, ("0", "1", "false", "true")) in ("1", "true")


def is_first_rank() -> bool:
    """Works before the process group exists."""
    return os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"


def warn_once_per_job(message: str) -> None:
    if is_first_rank():
        logger.warning(message)
