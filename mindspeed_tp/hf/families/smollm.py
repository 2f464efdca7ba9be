"""SmolLM3: Llama with no RoPE in some layers."""

from __future__ import annotations

from mindspeed_tp.hf import options
from mindspeed_tp.hf.architecture import Settings
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.families import llama, windows
from mindspeed_tp.hf.families.family import Family
from mindspeed_tp.hf.sizes import ModelSizes


def _read(config: Config, sizes: ModelSizes) -> Settings:
    config.ignore("no_rope_layer_interval")  # transformers derives no_rope_layers from it.
    # In spite of its name, that list has a 1 for each layer with RoPE.
    without = config.for_each_layer("no_rope_layers", sizes.layers, off=1, on=0)
    own = {"no_rope_freq": options.pattern("no_rope_freq", without)}
    return llama.read(config, sizes) | windows.by_layer_type(config, sizes) | own


SMOLLM3 = Family("SmolLM3", "SmolLM3ForCausalLM", _read, llama.MODULES)
