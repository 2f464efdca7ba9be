"""Reads Megatron's flags for `plan`: the model's sizes, and the options that decide its layers."""

from __future__ import annotations

import argparse
import re
from dataclasses import replace
from typing import Any

from mindspeed_tp.cli.plan import hybrid_flags
from mindspeed_tp.cli.plan.layer_pattern import layer_kinds
from mindspeed_tp.cli.text import count, positive
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf.sizes import TIED_FIELD, ModelSizes
from mindspeed_tp.layout import fp8, limits, patterns
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.options import Options

_REQUIRED = ("--num-layers", "--hidden-size", "--num-attention-heads")
_SIZES = (
    *_REQUIRED,
    "--num-query-groups",
    "--kv-channels",
    "--ffn-hidden-size",
    "--vocab-size",
    "--padded-vocab-size",
    "--make-vocab-size-divisible-by",
    "--max-position-embeddings",
    "--decoder-seq-length",
    "--context-parallel-size",
    "--pipeline-model-parallel-size",
    *(f"--{name.replace('_', '-')}" for name in hybrid_flags.SIZES),
)
_SHORT = {"--context-parallel-size": ["--cp"], "--pipeline-model-parallel-size": ["--pp"]}
# For these, 0 means none.
_COUNTS = (
    "--num-experts",
    "--moe-ffn-hidden-size",
    "--moe-shared-expert-intermediate-size",
    "--moe-latent-size",
    "--moe-router-topk",
    "--q-lora-rank",
    "--kv-lora-rank",
    "--qk-head-dim",
    "--qk-pos-emb-head-dim",
    "--v-head-dim",
    "--mtp-num-layers",
)
_SWITCHES = (
    "--group-query-attention",
    "--attention-output-gate",
    "--multi-latent-attention",
    "--swiglu",
    "--quick-geglu",
    "--untie-embeddings-and-output-weights",
    "--use-rotary-position-embeddings",
    "--sequence-parallel",
    "--use-flash-attn",
    "--alibi",
    "--use-torch-fsdp2",
    "--use-megatron-fsdp",
    "--use-legacy-models",
)
_POSITIONS = ["learned_absolute", "rope", "yarn", "mrope", "relative", "alibi", "none"]
# Flags that take a name. The choices are listed where a typo would silently change the plan.
_NAMES = {
    "--position-embedding-type": _POSITIONS,
    "--transformer-impl": ["local", "transformer_engine", "inference_optimized"],
    "--optimizer": None,
    "--muon-tp-mode": None,
    "--moe-layer-freq": None,
    **dict.fromkeys(hybrid_flags.NAMES),
}

#: Those of the above that say how a model is trained, and so also go with a config.
_OF_TRAINING = (
    "--context-parallel-size",
    "--pipeline-model-parallel-size",
    "--sequence-parallel",
    "--use-flash-attn",
    "--use-torch-fsdp2",
    "--use-megatron-fsdp",
    "--transformer-impl",
    "--optimizer",
    "--muon-tp-mode",
)

_UNPADDED = "a vocabulary that only --padded-vocab-size can state"
_NO_PATTERN = "recurrent layers with no --hybrid-layer-pattern"
# The flags that plan refuses, under the feature that they add.
_REFUSED = {
    "a layer of multi-token prediction that is used again": "--mtp-use-repeated-layer",
    "another kind of attention": "--linear-attention-type",
    "layers that differ": """--hybrid-attention-ratio --hybrid-mlp-ratio
        --heterogeneous-layers-config-path --heterogeneous-layers-config-encoded-json""",
    "a wider residual stream": "--enable-mhc-connections --wide-residual",
    "an encoder and a decoder": "--encoder-num-layers --decoder-num-layers",
    "weights that are split further": "--tensor-parallel-num-weight-shards",
    "a model that is described elsewhere": "--yaml-cfg",
    _NO_PATTERN: "--is-hybrid-model",
    _UNPADDED: "--no-pad-vocab-size --disable-pad-vocab-size",
}
# These may override the sizes in the other flags, so plan prints an assumption for each.
_ASSUMED = {
    "--spec": "The layers of --spec are Megatron's usual ones, of the flags' sizes.",
    "--use-checkpoint-args": "The checkpoint of --use-checkpoint-args agrees with these flags.",
    "--vocab-extra-ids": "The vocabulary's size includes the tokens of --vocab-extra-ids.",
}
_FEATURES = {flag: feature for feature, flags in _REFUSED.items() for flag in flags.split()}


def add_to(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "Megatron's flags",
        "Paste a whole command line. Other flags are skipped, or refused if they change the count.",
    )
    for flag in _SIZES:
        group.add_argument(flag, *_SHORT.get(flag, ()), type=positive, metavar="N")
    for flag in _COUNTS:
        group.add_argument(flag, type=count, metavar="N")
    for flag in _SWITCHES:
        group.add_argument(flag, action="store_true")
    for flag, choices in _NAMES.items():
        group.add_argument(flag, choices=choices, metavar="NAME")
    # These two go with a MODEL as well.
    parser.add_argument(
        "--fp8-format", dest="fp8", metavar="NAME", help="split in the units that FP8 needs"
    )
    parser.add_argument("--fp8-recipe", metavar="NAME", help=", ".join(fp8.RECIPES))
    for flag in (*_FEATURES, *_ASSUMED):
        group.add_argument(flag, nargs="*", help=argparse.SUPPRESS)


def of_model(flags: argparse.Namespace) -> list[str]:
    """Returns the given flags that describe the model, as a config would."""
    known = (*_SIZES, *_COUNTS, *_SWITCHES, *_NAMES, *_FEATURES, *_ASSUMED)
    given = (flag for flag in known if _value(flags, flag) not in (None, False))
    return [flag for flag in given if flag not in _OF_TRAINING]


def _value(flags: argparse.Namespace, flag: str) -> Any:
    return getattr(flags, flag.removeprefix("--").replace("-", "_"))


def model_of(flags: argparse.Namespace) -> ModelSizes:
    """Returns the model's sizes, with Megatron's defaults and its vocabulary padding at TP=1."""
    _refuse_uncounted(flags)
    flags.num_layers = hybrid_flags.layers_of(flags)
    missing = [flag for flag in _REQUIRED if not _value(flags, flag)]
    if not flags.vocab_size and not flags.padded_vocab_size:
        missing.append("--vocab-size")
    if missing:
        raise ValueError(f"Give a MODEL, or Megatron's flags. Missing: {', '.join(missing)}.")
    hidden, heads = flags.hidden_size, flags.num_attention_heads
    limits.require_at_most(limits.MAX_LAYERS, flags.num_layers, "--num-layers")
    limits.require_at_most(limits.MAX_LAYERS, flags.mtp_num_layers or 0, "--mtp-num-layers")
    limits.require_at_most(limits.MAX_HEADS, heads, "--num-attention-heads")
    for flag in (*_SIZES, *_COUNTS):
        limits.require_at_most(limits.MAX_WIDTH, _value(flags, flag) or 0, flag)
    if flags.num_query_groups and not flags.group_query_attention:
        raise ValueError("Megatron ignores --num-query-groups without --group-query-attention.")
    if hidden % heads and not flags.kv_channels:
        raise ValueError(
            f"--hidden-size {hidden} does not divide into {heads} heads. Add --kv-channels."
        )

    rotary = 64 if flags.qk_pos_emb_head_dim is None else flags.qk_pos_emb_head_dim
    default_ffn = int(4 * hidden * 2 / 3 / 64) * 64 if flags.swiglu else 4 * hidden
    fields = {
        "num_layers": flags.num_layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_query_groups": (flags.num_query_groups or 1) if flags.group_query_attention else heads,
        "kv_channels": flags.kv_channels or hidden // heads,
        "ffn_hidden_size": flags.ffn_hidden_size or default_ffn,
        "gated_linear_unit": flags.swiglu or flags.quick_geglu,
        "vocab_size": flags.padded_vocab_size or round_up(flags.vocab_size, _multiple(flags)),
        TIED_FIELD: not flags.untie_embeddings_and_output_weights,
        "attention_output_gate": flags.attention_output_gate,
        "multi_latent_attention": flags.multi_latent_attention,
        "q_lora_rank": flags.q_lora_rank or None,
        "kv_lora_rank": flags.kv_lora_rank or 32,
        "qk_head_dim": flags.qk_head_dim or 128,
        "qk_pos_emb_head_dim": rotary,
        "v_head_dim": flags.v_head_dim or 128,
    }
    assumed = [sentence for flag, sentence in _ASSUMED.items() if _is_on(flags, flag)]
    if flags.multi_latent_attention and flags.transformer_impl == "local":
        assumed.append("Every rank has the whole down-projections, as in TE's spec.")
    model = ModelSizes(fields, _learned_positions(flags) * hidden, tuple(assumed))
    if flags.num_experts:
        model = _with_experts(model, flags)
    return hybrid_flags.with_mixers(model, flags)


def _with_experts(model: ModelSizes, flags: argparse.Namespace) -> ModelSizes:
    if (pattern := patterns.of_settings(flags)) and patterns.EXPERTS not in pattern:
        return model
    return model.changed(moe_latent_size=flags.moe_latent_size).with_experts(
        number=flags.num_experts,
        width=flags.moe_ffn_hidden_size or model.shape.ffn,
        shared_width=flags.moe_shared_expert_intermediate_size,
        kinds=layer_kinds("--moe-layer-freq", flags.moe_layer_freq or "1", model.layers),
        top_k=flags.moe_router_topk or 2,
    )


def _multiple(flags: argparse.Namespace) -> int:
    return flags.make_vocab_size_divisible_by or 128


def _learned_positions(flags: argparse.Namespace) -> int:
    learned = flags.position_embedding_type in (None, "learned_absolute")
    if learned and not flags.use_rotary_position_embeddings:
        return flags.max_position_embeddings or 0
    return 0


def _is_on(flags: argparse.Namespace, flag: str) -> bool:
    return _value(flags, flag) not in (None, ["0"])


def _refuse_uncounted(flags: argparse.Namespace) -> None:
    features = dict(_FEATURES)
    if re.search("mamba|hybrid", " ".join(flags.spec or ())):
        features["--spec"] = _NO_PATTERN
    is_stated = {_UNPADDED: flags.padded_vocab_size, _NO_PATTERN: patterns.of_settings(flags)}
    for flag, feature in features.items():
        if _is_on(flags, flag) and not is_stated.get(feature):
            raise UnsupportedError(
                f"{flag} adds {feature}, which plan cannot count. "
                "Leave it out to plan the GPT model of the other flags."
            )


def options_of(flags: argparse.Namespace, has_te: bool) -> Options:
    multiple = None if flags.padded_vocab_size else _multiple(flags)
    options = replace(Options.of_flags(flags, has_te), vocabulary_multiple=multiple)
    if units := fp8.units_of(flags):
        options = replace(options, unit=units.width, block=units.block)
    return options.with_environment()
