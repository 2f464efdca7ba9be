"""Sliding windows, on all layers or on some."""

from __future__ import annotations

from mindspeed_tp.hf import options
from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.sizes import ModelSizes


def on_all_layers(config: Config) -> Settings:
    size = config.size_or_null("sliding_window")
    return {"window_size": size and (size - 1, 0)}  # transformers counts the query too.


def by_layer_type(config: Config, sizes: ModelSizes) -> Settings:
    # transformers has already turned these into layer_types.
    config.ignore("use_sliding_window max_window_layers sliding_window")
    kinds = sliding_layers(config, sizes)
    if not any(kinds):
        return {}
    return {
        "window_size": (config.size("sliding_window") - 1, 0),
        "window_attn_skip_freq": options.pattern("window_attn_skip_freq", kinds),
    }


def sliding_layers(config: Config, sizes: ModelSizes) -> list[int]:
    return config.for_each_layer("layer_types", sizes.layers, "full_attention", "sliding_attention")
