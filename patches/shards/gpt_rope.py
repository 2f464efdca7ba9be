"""Gives a GPTModel the forms of RoPE that Megatron lacks, or that its scripts do not pass on."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from megatron.core.models.common.embeddings import YarnRotaryEmbedding
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp_patches.engine import Call
from mindspeed_tp_patches.policy.job import extras_of, job


def before_building(call: Call, config: TransformerConfig) -> Call:
    uses_flags = not hasattr(config, "mindspeed_tp_extras")  # else set by `gpt_from_hf`
    lacks_factor = call.argument("seq_len_interpolation_factor") is None
    if job.interpolation_factor and uses_flags and lacks_factor:
        call = call.with_changes(seq_len_interpolation_factor=job.interpolation_factor)
    is_yarn = call.argument("position_embedding_type") == "yarn"
    if is_yarn and not config.multi_latent_attention:
        for name, value in job.yarn.items():
            vars(config).setdefault(name, value)
    if not extras_of(config).partial_yarn:
        return call
    # Not `is_yarn`: a model that copies an earlier one's arguments has "rope" there.
    if not hasattr(config, "yarn_rotary_scaling_factor"):
        raise UnsupportedError("--partial-yarn needs --position-embedding-type yarn.")
    # Attention takes YaRN's scale from the config, whichever module gives the angles.
    return call.with_changes(position_embedding_type="rope")


def add_to(model: GPTModel) -> None:
    extras = extras_of(model.config)
    if extras.llama3_rope:
        rope = _own_rope(model, "--llama3-rope")
        rope.inv_freq = rope._apply_scaling(rope.inv_freq, *extras.llama3_rope)
    if extras.partial_yarn:
        rope = _own_rope(model, "--partial-yarn")
        rope.inv_freq = _yarn_frequencies(model, len(rope.inv_freq))
    if extras.local_rotary_base:
        _add_local_rope(model, extras.local_rotary_base)


def _own_rope(model: GPTModel, flag: str) -> Any:
    if model.position_embedding_type != "rope" or model.config.multi_latent_attention:
        raise UnsupportedError(
            f"{flag} changes GPTModel's own RoPE, which this model does not use. Leave it "
            "out, or use the position embedding type rope without multi-latent attention."
        )
    return model.rotary_pos_emb


def _yarn_frequencies(model: GPTModel, pairs: int) -> Tensor:
    names = "original_max_position_embeddings beta_fast beta_slow correction_range_round_to_int"
    yarn = YarnRotaryEmbedding(
        2 * pairs,
        rotary_base=model.rotary_base,
        scaling_factor=model.config.yarn_rotary_scaling_factor,
        **{name: getattr(model.config, f"yarn_{name}") for name in names.split()},
    )
    angles, _ = yarn(2, packed_seq=True)  # Packed, so context parallelism leaves them whole.
    return angles[1, 0, 0, :pairs]


def _add_local_rope(model: GPTModel, base: int) -> None:
    config, rope = model.config, _own_rope(model, "--local-rotary-base")
    if config.flash_decode or config.rotary_interleaved or extras_of(config).partial_yarn:
        raise UnsupportedError(
            "--local-rotary-base does not go with flash decoding, interleaved RoPE or YaRN."
        )
    hook = partial(_with_local_angles, base, rope.seq_len_interpolation_factor or 1)
    for layer in model.decoder.layers:
        pattern = config.window_size, config.window_attn_skip_freq
        if is_layer_window_attention(*pattern, layer.layer_number):
            layer.self_attention.register_forward_pre_hook(hook, with_kwargs=True)


def _with_local_angles(
    base: int, factor: float, attention: object, inputs: tuple, named: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    """Recomputes RoPE's angles for `base`. The first angle of each token equals its position."""
    given = named["rotary_pos_emb"]  # [positions, 1, 1, features]
    positions, features = (given[..., :1].float() * factor).round(), given.size(-1)
    exponents = torch.arange(0, features, 2, dtype=torch.float32, device=given.device) / features
    angles = positions * (1.0 / base**exponents)
    return inputs, named | {"rotary_pos_emb": torch.cat([angles, angles], dim=-1)}
