"""Each of Megatron's options that a Hugging Face config can set, under its name in Python.

The flags, the arguments of `gpt_from_hf` and the checks of a run all follow from this table.
"""

from __future__ import annotations

from enum import Enum, auto
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple


class Role(Enum):
    #: It changes the tensors' shapes, so a wrong value shows when they are loaded.
    SHAPE = auto()
    #: It changes what the same tensors compute.
    MATHS = auto()
    #: A run may choose it freely.
    FREE = auto()


class Option(NamedTuple):
    role: Role
    #: The value without the flag.
    default: Any = None
    #: The flag, if it differs from the option's name. A boolean's flag inverts the default.
    flag: str = ""
    #: The name in `args`, if it differs. There are several if Megatron's versions differ.
    in_args: str = ""
    #: The part of a model without which it has no effect.
    needs: str = ""
    #: For a 0 or 1 per layer that can also be given as a number n: the value of every nth layer.
    each_nth: int | None = None

    def canonical(self, value: Any, layers: int) -> Any:
        """Returns a form of `value` that is equal for all values that give the same model."""
        if self.each_nth is None or not isinstance(value, int):
            return list(value) if isinstance(value, (list, tuple)) else value
        nth = (value > 0 and (layer + 1) % value == 0 for layer in range(layers))
        return [int(is_nth == self.each_nth) for is_nth in nth]


_shape, _maths, _free = (partial(Option, role) for role in (Role.SHAPE, Role.MATHS, Role.FREE))


def _of_part(part: str, **options: Option) -> dict[str, Option]:
    return {name: option._replace(needs=part) for name, option in options.items()}


OPTIONS = {
    "num_layers": _shape(),
    "hidden_size": _shape(),
    "ffn_hidden_size": _shape(),
    "num_attention_heads": _maths(),
    "kv_channels": _shape(),
    "num_query_groups": _shape(None, "group-query-attention num-query-groups"),
    "vocab_size": _shape(None, "padded-vocab-size"),
    "share_embeddings_and_output_weights": _shape(True, "untie-embeddings-and-output-weights"),
    "swiglu": _shape(False),
    "quick_geglu": _maths(False),
    "squared_relu": _maths(False),
    "glu_linear_offset": _maths(0),
    "activation_func_clamp_value": _maths(),
    "add_bias_linear": _shape(True, "disable-bias-linear"),
    "add_qkv_bias": _shape(False),
    "qk_layernorm": _shape(False),
    "attention_output_gate": _shape(False),
    "normalization": _shape("LayerNorm"),
    "layernorm_epsilon": _maths(1e-5, "norm-epsilon", "norm_epsilon layernorm_epsilon"),
    "layernorm_zero_centered_gamma": _maths(
        False, "apply-layernorm-1p", "apply_layernorm_1p layernorm_zero_centered_gamma"
    ),
    "softmax_type": _maths("vanilla"),
    "softmax_scale": _maths(),
    "max_sequence_length": _free(None, "max-position-embeddings"),
    "position_embedding_type": _maths("learned_absolute"),
    **_of_part(
        "rope",
        rotary_base=_maths(10000),
        rotary_percent=_maths(1),
        rotary_interleaved=_maths(False),
        rope_scaling=_maths(False, "use-rope-scaling", "use_rope_scaling"),
        seq_len_interpolation_factor=_maths(
            1, "rotary-seq-len-interpolation-factor", "rotary_seq_len_interpolation_factor"
        ),
        no_rope_freq=_maths(0, each_nth=1),
        apply_rope_fusion=_free(True, "no-rope-fusion"),
    ),
    "rope_scaling_factor": _maths(8, needs="rope scaling"),
    **_of_part(
        "yarn",
        yarn_rotary_scaling_factor=_maths(1, "rotary-scaling-factor", "rotary_scaling_factor"),
        yarn_original_max_position_embeddings=_maths(4096),
        yarn_beta_fast=_maths(32),
        yarn_beta_slow=_maths(1),
        yarn_mscale=_maths(1, "mscale", "mscale"),
        yarn_mscale_all_dim=_maths(0, "mscale-all-dim", "mscale_all_dim"),
        yarn_correction_range_round_to_int=_maths(True, "no-yarn-correction-range-round-to-int"),
    ),
    "window_size": _maths(),
    "window_attn_skip_freq": _maths(0, needs="window", each_nth=0),
    "multi_latent_attention": _shape(False),
    **_of_part(
        "latent attention",
        q_lora_rank=_shape(),
        kv_lora_rank=_shape(32),
        qk_head_dim=_shape(128),
        qk_pos_emb_head_dim=_shape(64),
        v_head_dim=_shape(128),
        rope_type=_maths("yarn"),
        rotary_scaling_factor=_maths(1),
        mscale_all_dim=_maths(0),
    ),
    **_of_part(
        "latent yarn",
        original_max_position_embeddings=_maths(4096),
        beta_fast=_maths(32, "mla-beta-fast"),
        beta_slow=_maths(1, "mla-beta-slow"),
        mscale=_maths(1),
    ),
    **_of_part(
        "gdn",
        experimental_attention_variant=_shape(),
        linear_attention_freq=_shape()._replace(each_nth=0),
        linear_conv_kernel_dim=_shape(),
        linear_num_key_heads=_maths(16),
        linear_num_value_heads=_shape(),
        linear_key_head_dim=_shape(),
        linear_value_head_dim=_shape(),
    ),
    "spec": _shape(),
    "hybrid_override_pattern": _shape(),
    **_of_part(
        "mamba",
        mamba_num_heads=_shape(),
        mamba_num_groups=_maths(8),
        mamba_head_dim=_shape(),
        mamba_state_dim=_shape(),
    ),
    "mtp_num_layers": _shape(),
    **_of_part(
        "experts",
        num_moe_experts=_shape(None, "num-experts", "num_experts"),
        moe_ffn_hidden_size=_shape(),
        moe_latent_size=_shape(),
        moe_layer_freq=_shape(1),
        moe_shared_expert_intermediate_size=_shape(),
        moe_shared_expert_gate=_shape(False),
        moe_router_topk=_maths(2),
        moe_router_score_function=_maths("softmax"),
        moe_router_topk_scaling_factor=_maths(1),
        moe_router_num_groups=_maths(),
        moe_router_group_topk=_maths(),
        moe_router_enable_expert_bias=_shape(False),
        moe_router_dtype=_free(),
        expert_tensor_parallel_size=_free(),
        bias_dropout_fusion=_free(True, "no-bias-dropout-fusion"),
        bias_activation_fusion=_free(True, "no-bias-gelu-fusion"),
    ),
    "moe_router_pre_softmax": _maths(False, needs="softmax router"),
    "attention_dropout": _free(),
    "hidden_dropout": _free(),
}

#: `GPTModel` takes these, and its config the others.
OF_THE_MODEL = """vocab_size max_sequence_length share_embeddings_and_output_weights rotary_base
    position_embedding_type rotary_percent rope_scaling seq_len_interpolation_factor"""
#: `args` may lack these, since Megatron has no flag for them, or only its newer releases have.
ONLY_IF_GIVEN = ("softmax_scale", "beta_fast", "beta_slow", "original_max_position_embeddings")


def flag_of(name: str) -> str:
    """Returns the option's flag, without the leading dashes."""
    return (OPTIONS[name].flag or name.replace("_", "-")).split()[-1]


def names_in_args(name: str) -> list[str]:
    return (OPTIONS[name].in_args or name).split()


def as_words(name: str, value: Any) -> list[str]:
    flags = [f"--{flag}" for flag in (OPTIONS[name].flag or flag_of(name)).split()]
    if isinstance(value, bool):
        return [] if value == OPTIONS[name].default else flags
    if (text := as_text(value)).startswith("-"):  # A pattern may start so, as a flag does.
        return [f"{flags[0]}={text}"]
    return [*flags, *text.split()]


def as_text(value: Any) -> str:
    if isinstance(value, list):  # A shell would expand `[0,1]` as a glob.
        return "+".join(f"[{kind}]*{len(list(run))}" for kind, run in groupby(value))
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def pattern(name: str, kinds: list[int]) -> int | list[int] | None:
    """Returns the shortest value of the option that means `kinds`, or None for the default."""
    option = OPTIONS[name]
    period = kinds.index(option.each_nth) + 1 if option.each_nth in kinds else 0
    if option.canonical(period, len(kinds)) != kinds:
        return kinds
    if not period and option.default is None:
        return kinds
    # Megatron takes a period of layers without RoPE only if it divides the number of layers.
    return kinds if period and name == "no_rope_freq" and len(kinds) % period else period or None
