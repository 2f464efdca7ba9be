"""Reads Megatron's flags for recurrent layers and for multi-token prediction."""

from __future__ import annotations

import argparse
from dataclasses import replace

from mindspeed_tp.cli.plan.layer_pattern import layer_kinds
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf.sizes import PATTERN, ModelSizes
from mindspeed_tp.layout import limits, patterns
from mindspeed_tp.layout.mixers import GATED_DELTA_NET
from mindspeed_tp.layout.refusals import SPARSE_ATTENTION

#: Each size, with Megatron's default.
SIZES = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_num_heads": None,
    "mamba_num_groups": 8,
    "mamba_head_dim": 64,
    "mamba_state_dim": 128,
}
NAMES = (
    "--experimental-attention-variant",
    "--linear-attention-freq",
    "--hybrid-layer-pattern",
    "--hybrid-override-pattern",
    "--mtp-hybrid-override-pattern",
)


def layers_of(flags: argparse.Namespace) -> int | None:
    """Returns the number of layers. A pattern states it too."""
    return len(patterns.layers_in(patterns.of_settings(flags))) or flags.num_layers


def with_mixers(model: ModelSizes, flags: argparse.Namespace) -> ModelSizes:
    sizes = {name: getattr(flags, name) or default for name, default in SIZES.items()}
    pattern, variant = patterns.of_settings(flags), flags.experimental_attention_variant
    if symbols := patterns.other_symbols(pattern):
        raise _uncounted(f"{symbols!r} in the layer pattern")
    if variant == SPARSE_ATTENTION:
        model = model.assuming("Sparse attention counts as latent attention, without its indexer.")
    elif variant not in (None, *GATED_DELTA_NET):
        raise _uncounted(f"--experimental-attention-variant {variant}")
    if patterns.EXPERTS in pattern and not flags.num_experts:
        raise ValueError(f"The layer pattern has {patterns.EXPERTS}, which needs --num-experts.")
    if pattern:
        _, *depths = pattern.split(patterns.MTP)
        of_mtp = depths[0] if depths else flags.mtp_hybrid_override_pattern or ""
        if len(set(depths)) > 1 or (flags.mtp_num_layers and not of_mtp):
            raise ValueError(
                f"{pattern:.80} must end in the same layers for each depth of multi-token "
                "prediction, as in M*M-/M*/M*."
            )
        limits.require_at_most(limits.MAX_LAYERS, len(of_mtp), "The length of MTP's pattern")
        if symbols := patterns.other_symbols(of_mtp):
            raise _uncounted(f"{symbols!r} in the pattern of multi-token prediction")
        model = replace(model.changed(**sizes, **{PATTERN: pattern}), mtp_pattern=of_mtp)
        return model.with_mtp(len(depths) or flags.mtp_num_layers or 0)
    if variant in GATED_DELTA_NET:
        if not flags.linear_attention_freq:
            raise ValueError("Gated DeltaNet needs --linear-attention-freq, such as 4.")
        kinds = layer_kinds("--linear-attention-freq", flags.linear_attention_freq, model.layers)
        model = model.changed(
            **sizes, experimental_attention_variant=variant, linear_attention_freq=kinds
        )
    return model.with_mtp(flags.mtp_num_layers or 0)


def _uncounted(setting: str) -> UnsupportedError:
    return UnsupportedError(
        f"{setting} adds another kind of layer, which plan cannot count. It counts attention, "
        "Gated DeltaNet, Mamba, MLPs and experts."
    )
