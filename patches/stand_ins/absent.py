"""Options that need a library which is absent, and the one line that tells the user so."""

from __future__ import annotations

import importlib.util
from functools import cache

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend

# For each option: the module that it needs, the value that needs it, and the value that does not.
_OPTIONS = {
    "apply_rope_fusion": ("transformer_engine", True, False),
    "cross_entropy_fusion_impl": ("transformer_engine", "te", "native"),
    "masked_softmax_fusion": ("scaled_masked_softmax_cuda", True, False),
    "moe_grouped_gemm": ("grouped_gemm", True, False),
    "moe_permute_fusion": ("transformer_engine", True, False),
    "moe_router_fusion": ("transformer_engine", True, False),
    "moe_router_aux_loss_fusion": ("transformer_engine", True, False),
    "persist_layer_norm": ("apex", True, False),
}

_changes: dict[str, None] = {}


@cache
def usable(module: str) -> bool:
    return current_backend().runs_nvidia_libraries and importlib.util.find_spec(module) is not None


def note(change: str) -> None:
    _changes[change] = None


def report() -> None:
    """One line for all that has changed since the last one, and never the same line twice."""
    if _changes:
        _warn(f"mindspeed-tp stands in for Transformer Engine or Apex: {'; '.join(_changes)}.")
    _changes.clear()


_warn = cache(environment.warn_once_per_job)


def relax_options(config: object) -> None:
    for name, (module, needy, plain) in _OPTIONS.items():
        if (
            getattr(config, name, None) == needy
            and not usable("transformer_engine")
            and not usable(module)
        ):
            setattr(config, name, plain)
            note(f"{name}={plain}")
