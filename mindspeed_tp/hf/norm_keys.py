"""A norm has one checkpoint key where TE fuses it into the next linear, and another where not."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple


class Names(NamedTuple):
    local: str
    fused: str


ATTENTION_NORM = Names("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
MLP_NORM = Names("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
LATENT_NORMS = (
    Names("self_attention.q_layernorm.", "self_attention.linear_q_up_proj.layer_norm_"),
    Names("self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj.layer_norm_"),
)


def has_either_name(key: str) -> bool:
    """Whether `key` belongs to a model whose local and TE specs name their norms differently."""
    return ".mlp.router." in key or ".linear_kv_up_proj." in key


def as_stored(key: str, stored: Container[str]) -> str:
    pairs = (MLP_NORM, *LATENT_NORMS)
    others = (key.replace(*names) for one, other in pairs for names in ((one, other), (other, one)))
    return next((each for each in (key, *others) if each in stored), key)
