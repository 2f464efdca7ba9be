"""RoPE and its scalings, in the options of Megatron's GPTModel or of its latent attention."""

from __future__ import annotations

import math

from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config

_MAX_BASE = 2**53  # --rotary-base takes integers, and a float is exact up to here.
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_LLAMA3_IN_MEGATRON = (8, 1, 4, 8192)


def parameters(config: Config) -> Config:
    """Collects RoPE's parameters: one field in transformers 5, and three in transformers 4."""
    names = ("rope_theta", "partial_rotary_factor")
    older = {name: config[name] for name in names if config.gives(name)}
    scaling, newer = config["rope_scaling"], config["rope_parameters"]
    return Config(config.file, older | (newer or scaling or {}))


def kind_of(rope: Config, *supported: str) -> str:
    rope = rope.with_defaults({"rope_type": rope["type"] or "default"})
    rope.require("rope_type", *supported)
    return rope["rope_type"]


def read(rope: Config, partial: bool = False, interleaved: bool = False) -> Settings:
    """Reads RoPE's options. `partial` says whether the family can rotate only part of a head."""
    kind, percent = kind_of(rope, "default", "linear", "llama3", "yarn"), 1.0
    if partial or kind != "default":  # Elsewhere transformers ignores it.
        percent = rope.number("partial_rotary_factor", 1.0)
    if percent > 1 or (percent < 1 and not partial):
        raise rope.unsupported("partial_rotary_factor", "up to 1.0" if partial else "1.0")
    settings: Settings = {
        "position_embedding_type": "yarn" if kind == "yarn" else "rope",
        "rotary_base": rope.size("rope_theta", limit=_MAX_BASE),
        "rotary_percent": percent if percent < 1 else None,
        "rotary_interleaved": interleaved,
    }
    if kind == "linear":
        settings["seq_len_interpolation_factor"] = rope.size("factor")  # Its flag is an integer.
    if kind == "llama3":
        numbers = tuple(map(rope.number, _LLAMA3))
        is_built_in = numbers == _LLAMA3_IN_MEGATRON
        settings |= {"rope_scaling": True} if is_built_in else {"llama3_rope": numbers}
    if kind == "yarn":
        settings |= {f"yarn_{name}": value for name, value in _yarn(rope).items()}
        settings["yarn_correction_range_round_to_int"] = rope.switch("truncate", True)
        settings["partial_yarn"] = percent < 1 or interleaved
    return settings


def read_for_latents(rope: Config) -> Settings:
    settings = {
        "position_embedding_type": "rope",
        "rotary_base": rope.size("rope_theta", limit=_MAX_BASE),
    }
    if kind_of(rope, "default", "yarn") == "default":
        # Megatron's fused kernel for latent attention has only YaRN.
        unscaled = {"rotary_scaling_factor": 1.0, "mscale_all_dim": 0.0, "apply_rope_fusion": False}
        return settings | {"rope_type": "rope"} | unscaled
    rope.with_defaults({"truncate": True}).require("truncate", True)
    rope.require("partial_rotary_factor", 1.0, None)
    return settings | {"rope_type": "yarn"} | _yarn(rope)


def _yarn(rope: Config) -> Settings:
    """Reads YaRN. Megatron scales by `m(mscale) / m(mscale_all_dim)`, `m(x) = 1 + x * slope`."""

    def number(key: str, default: float) -> float:  # transformers treats 0 as absent.
        return rope.number(key) if rope[key] else default

    if (factor := rope.number("factor")) < 1:
        raise rope.unsupported("factor", "a number from 1 up")
    slope = 0.1 * math.log(factor)
    mscale, all_dim = number("mscale", 0.0), number("mscale_all_dim", 0.0)
    if rope["attention_factor"] is not None or bool(mscale) != bool(all_dim):
        scale = rope.number("attention_factor", 1 + slope)
        if not slope and scale != 1:
            raise rope.unsupported("attention_factor", "1, with a factor of 1,")
        mscale = (scale * (1 + all_dim * slope) - 1) / slope if slope else 1.0
    elif not mscale:
        mscale = 1.0
    return {
        "rotary_scaling_factor": factor,
        "original_max_position_embeddings": rope.size("original_max_position_embeddings"),
        "beta_fast": number("beta_fast", 32.0),
        "beta_slow": number("beta_slow", 1.0),
        "mscale": mscale,
        "mscale_all_dim": all_dim,
    }
