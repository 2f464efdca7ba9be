"""Sliding windows, on all layers or on some."""

from __future__ import annotations

from mindspeed_tp.hf import options
from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.sizes.model import ModelSizes


def on_all_layers(config: Config) -> Settings:
    size = config.size_or_null("sliding_window")
    return {"window_size": size and (size - 1, 0)}  # It counts the query's own key.


def by_layer_type(config: Config, sizes: ModelSizes) -> Settings:
    config.ignore("use_sliding_window max_window_layers sliding_window")  # They lead to the types.
    kinds = layers_with_one(config, sizes)
    if not any(kinds):
        return {}
    return {
        "window_size": (config.size("sliding_window") - 1, 0),
        "window_attn_skip_freq": options.pattern("window_attn_skip_freq", kinds),
    }


def layers_with_one(config: Config, sizes: ModelSizes) -> list[int]:
    return config.for_each_layer("layer_types", sizes.layers, "full_attention", "sliding_attention")
