"""Options that need a library which is absent, and the one line that tells the user so."""

from __future__ import annotations

from functools import cache

from mindspeed_tp import environment
from mindspeed_tp.backends import libraries

# For each option: what serves it beside TE, the value that needs that, and the value that does not.
_OPTIONS = {
    "apply_rope_fusion": (None, True, False),
    "cross_entropy_fusion_impl": (None, "te", "native"),
    "masked_softmax_fusion": ("scaled_masked_softmax_cuda", True, False),
    "moe_permute_fusion": (None, True, False),
    "moe_router_fusion": (None, True, False),
    "moe_router_aux_loss_fusion": (None, True, False),
    "persist_layer_norm": ("apex", True, False),
}

_changes: dict[str, None] = {}


def note(change: str) -> None:
    _changes[change] = None


def report() -> None:
    """One line for all that has changed since the last one, and never the same line twice."""
    if _changes:
        _warn(f"mindspeed-tp stands in for Transformer Engine or Apex: {'; '.join(_changes)}.")
    _changes.clear()


_warn = cache(environment.warn_once_per_job)


def relax_options(config: object) -> None:
    if libraries.has_te():
        return
    for name, (module, needy, plain) in _OPTIONS.items():
        if getattr(config, name, None) == needy and not (module and libraries.has(module)):
            setattr(config, name, plain)
            note(f"{name}={plain}")
