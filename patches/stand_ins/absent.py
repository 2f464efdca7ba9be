"""Turns off the options that need a missing library, and logs all fallbacks in one line."""

from __future__ import annotations

from collections.abc import Iterable

from mindspeed_tp.backends import libraries
from mindspeed_tp.environment import warn_without_repeating

#: The options that overlap TE's own GEMMs.
_OVERLAPS = (
    "tp_comm_overlap",
    "delay_wgrad_compute",
    "overlap_dispatch_backward_with_experts_wgrad",
)
#: Megatron's training reads these from the flags too.
READ_FROM_FLAGS = (*_OVERLAPS, "cuda_graph_impl", "external_cuda_graph")
# Option: (a library other than TE that provides it, the value that needs one, the fallback).
_OPTIONS = {
    "apply_rope_fusion": (None, True, False),
    "cross_entropy_fusion_impl": (None, "te", "native"),
    "cuda_graph_impl": (None, "transformer_engine", "none"),
    "external_cuda_graph": (None, True, False),
    "masked_softmax_fusion": ("scaled_masked_softmax_cuda", True, False),
    "moe_permute_fusion": (None, True, False),
    "moe_router_fusion": (None, True, False),
    "moe_router_aux_loss_fusion": (None, True, False),
    "persist_layer_norm": ("apex", True, False),
    **dict.fromkeys(_OVERLAPS, (None, True, False)),
}

_changes: dict[str, None] = {}


def record(change: str) -> None:
    _changes[change] = None


def report() -> None:
    """Logs the fallbacks recorded by `record` since the last report, unless that repeats a line."""
    if _changes:
        warn_without_repeating(
            f"mindspeed-tp stands in for Transformer Engine or Apex: {'; '.join(_changes)}."
        )
    _changes.clear()


def relax_options(config: object, names: Iterable[str] = _OPTIONS) -> None:
    if libraries.has_te():
        return
    for name in names:
        module, fused, fallback = _OPTIONS[name]
        if getattr(config, name, None) == fused and not (module and libraries.has(module)):
            setattr(config, name, fallback)
            record(f"{name}={fallback}")
