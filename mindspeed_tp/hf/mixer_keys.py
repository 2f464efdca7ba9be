"""Reads which layers of a Hugging Face model have a mixer, and the mixer's sizes."""

from __future__ import annotations

from dataclasses import replace

from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.options import OPTIONS
from mindspeed_tp.hf.sizes import PATTERN, ModelSizes
from mindspeed_tp.layout import limits, patterns

# transformers has the same names for these as Megatron.
_GDN_HEADS = ("linear_num_key_heads", "linear_num_value_heads")
_GDN_WIDTHS = ("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim")

_SYMBOLS = {
    **dict.fromkeys(["mamba", "linear_attention"], patterns.MAMBA),
    **dict.fromkeys(["attention", "full_attention"], patterns.ATTENTION),
    "mlp": patterns.MLP,
    "moe": patterns.EXPERTS,
}


def gated_delta_net(config: Config, model: ModelSizes) -> ModelSizes:
    """Reads Qwen's hybrids, whose attention has an output gate."""
    if config.gives("layer_types"):
        names = "full_attention", "linear_attention"
        has_mixer = config.for_each_layer("layer_types", model.layers, *names)
    else:
        every = config.size("full_attention_interval")
        has_mixer = OPTIONS["linear_attention_freq"].canonical(every, model.layers)
    sizes = {key: config.size(key, limit=limits.MAX_HEADS) for key in _GDN_HEADS}
    sizes |= {key: config.size(key) for key in _GDN_WIDTHS}
    model = model.changed(attention_output_gate=True)
    if not any(has_mixer):
        return model
    variant = {"experimental_attention_variant": "gated_delta_net"}
    return model.changed(**variant, **sizes, linear_attention_freq=has_mixer)


def mamba(config: Config, model: ModelSizes) -> ModelSizes:
    """Reads Nemotron-H, each of whose layers is one block."""
    config.require_key("layers_block_type", "layer_types", PATTERN)
    pattern = _pattern(config, PATTERN, "layers_block_type", "layer_types")
    if not pattern:
        raise ValueError(f"{config.file} has no layers. Set layers_block_type or {PATTERN}.")
    model = model.changed(
        **{PATTERN: pattern},
        num_layers=len(pattern),
        mamba_num_heads=config.size("mamba_num_heads", limit=limits.MAX_HEADS),
        mamba_num_groups=config.size("n_groups", "mamba_n_groups", limit=limits.MAX_HEADS),
        mamba_head_dim=config.size("mamba_head_dim"),
        mamba_state_dim=config.size("ssm_state_size"),
    )
    of_mtp = _pattern(config, f"mtp_{PATTERN}", "mtp_layers_block_type")
    return replace(model, mtp_pattern=of_mtp or patterns.ATTENTION + patterns.EXPERTS)


def _pattern(config: Config, as_text: str, *as_list: str) -> str:
    """Reads a list of the layers' types, or else the pattern that older configs have instead."""
    key = next(filter(config.gives, (*as_list, as_text)), None)
    if key is None:
        return ""
    table = {each: each for each in _SYMBOLS.values()} if key == as_text else _SYMBOLS
    layers = config[key]
    if not isinstance(layers, str | list) or any(str(each) not in table for each in layers):
        raise config.unsupported(key, f"a sequence of {' '.join(table)}")
    limits.require_at_most(limits.MAX_LAYERS, len(layers), f"The length of {key} in {config.file}")
    return "".join(table[each] for each in layers)
