"""The two checkpoint keys of a norm: as its own module, or fused into the next linear by TE."""

from __future__ import annotations

from collections.abc import Container

# Each pair has the local name first, and the fused name second.
ATTENTION_NORM = ("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
MLP_NORM = ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
LATENT_NORMS = (
    ("self_attention.q_layernorm.", "self_attention.linear_q_up_proj.layer_norm_"),
    ("self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj.layer_norm_"),
)


def has_either_name(key: str) -> bool:
    """Returns whether `key` is of a model whose norms the local and TE specs name differently."""
    return ".mlp.router." in key or ".linear_kv_up_proj." in key


def as_stored(key: str, stored: Container[str]) -> str:
    """Returns the spelling of `key` that is in `stored`, or `key` itself if there is none."""
    pairs = (MLP_NORM, *LATENT_NORMS)
    others = (key.replace(*names) for one, other in pairs for names in ((one, other), (other, one)))
    return next((each for each in (key, *others) if each in stored), key)
