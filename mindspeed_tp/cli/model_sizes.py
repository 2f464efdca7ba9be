"""A model's sizes, from a Hugging Face config or from Megatron's flags."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Any

from mindspeed_tp import hub
from mindspeed_tp.cli.text import positive
from mindspeed_tp.layout import ModelShape
from mindspeed_tp.layout.alternatives import round_up

_KEYS = {
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "groups": ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "head_size": ("head_dim", "kv_channels"),
    "ffn": ("intermediate_size", "ffn_hidden_size", "n_inner", "ffn_dim"),
    "vocabulary": ("vocab_size", "padded_vocab_size"),
}
_UNGATED = """bert bloom codegen falcon gpt2 gpt_bigcode gpt_neo gpt_neox gptj mpt nemotron opt
    phi roberta starcoder2"""
_TIED_BY_DEFAULT = ("bloom", "falcon", "gemma", "gpt2", "gpt_bigcode", "opt", "starcoder2")
_NOT_DENSE = ("num_local_experts", "num_experts", "n_routed_experts", "kv_lora_rank")
_REQUIRED_FLAGS = ("num-layers", "hidden-size", "num-attention-heads")
_OPTIONAL_FLAGS = ("num-query-groups", "kv-channels", "ffn-hidden-size", "vocab-size")


@dataclass(frozen=True)
class ModelSizes:
    shape: ModelShape
    layers: int
    tied: bool


def from_config(source: str) -> ModelSizes:
    file = hub.config_file(source)
    config = hub.read_json(file)
    if isinstance(config.get("text_config"), dict):
        config |= config["text_config"]
    _require_dense([key for key in _NOT_DENSE if config.get(key)], source)

    def size(name: str, default: int | None = None) -> int:
        key = next((key for key in _KEYS[name] if config.get(key) is not None), None)
        if key is None:
            if default is None:
                raise ValueError(
                    f"{file} lacks {_KEYS[name][0]}. Add it, or give Megatron's flags."
                )
            return default
        value = config[key]
        if type(value) not in (int, float) or value < 1 or value % 1:
            raise ValueError(f"{key} in {file} is {value!r}; it must be a whole number above 0.")
        return int(value)

    family = str(config.get("model_type") or ("gpt2" if "n_embd" in config else ""))
    gated = family not in _UNGATED.split()
    hidden, heads = size("hidden"), size("heads")
    multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
    shape = ModelShape(
        hidden=hidden,
        heads=heads,
        groups=1 if multi_query else size("groups", heads),
        head_size=size("head_size", hidden // heads or None),
        ffn=size("ffn", None if gated else 4 * hidden),
        gated=gated,
        vocabulary=size("vocabulary"),
    )
    tied = config.get("tie_word_embeddings", family.startswith(_TIED_BY_DEFAULT))
    return ModelSizes(shape, size("layers"), bool(tied))


def add_megatron_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("Megatron's flags, in place of MODEL; others are ignored")
    for name in (*_REQUIRED_FLAGS, *_OPTIONAL_FLAGS, "padded-vocab-size"):
        flags.add_argument(f"--{name}", type=positive, metavar="N")
    flags.add_argument("--make-vocab-size-divisible-by", type=positive, default=128, metavar="N")
    for name in ("group-query-attention", "swiglu", "untie-embeddings-and-output-weights"):
        flags.add_argument(f"--{name}", action="store_true")


def megatron_flags_given(flags: Any) -> bool:
    return any(getattr(flags, n.replace("-", "_")) for n in (*_REQUIRED_FLAGS, *_OPTIONAL_FLAGS))


def from_flags(flags: Any) -> ModelSizes:
    """With Megatron's defaults, and its vocabulary padding at TP=1."""
    missing = [
        f"--{name}" for name in _REQUIRED_FLAGS if not getattr(flags, name.replace("-", "_"))
    ]
    if not flags.vocab_size and not flags.padded_vocab_size:
        missing.append("--vocab-size")
    if missing:
        raise ValueError(f"Give a MODEL, or Megatron's flags. Missing: {', '.join(missing)}.")
    others = [flag.partition("=")[0] for flag in flags.other_flags]
    _require_dense(
        [f for f in others if f in ("--num-experts", "--multi-latent-attention")], "This"
    )
    if flags.num_query_groups and not flags.group_query_attention:
        raise ValueError("Megatron ignores --num-query-groups without --group-query-attention.")
    hidden, heads = flags.hidden_size, flags.num_attention_heads
    default_ffn = int(4 * hidden * 2 / 3 / 64) * 64 if flags.swiglu else 4 * hidden
    shape = ModelShape(
        hidden=hidden,
        heads=heads,
        groups=(flags.num_query_groups or 1) if flags.group_query_attention else heads,
        head_size=flags.kv_channels or max(1, hidden // heads),
        ffn=flags.ffn_hidden_size or default_ffn,
        gated=flags.swiglu or "--quick-geglu" in others,
        vocabulary=flags.padded_vocab_size
        or round_up(flags.vocab_size, flags.make_vocab_size_divisible_by),
    )
    return ModelSizes(shape, flags.num_layers, not flags.untie_embeddings_and_output_weights)


def _require_dense(settings: list[str], model: str) -> None:
    if settings:
        raise ValueError(
            f"{model} has {settings[0]}. Only dense models with ordinary attention can be planned."
        )
