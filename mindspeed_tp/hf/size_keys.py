"""Reads a model's sizes from its Hugging Face config, for both `plan` and the conversions.

This module imports neither torch nor transformers. If the config leaves out a size that only
transformers knows, `read` raises `MissingKeyError`, and `completion.py` can fill it in.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from mindspeed_tp.hf import mixer_keys
from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.sizes import TIED, TIED_FIELD, ModelSizes
from mindspeed_tp.layout import limits, patterns

_GROUPS, _HEAD_SIZE, _TOP_K = "num_key_value_heads", "head_dim", "num_experts_per_tok"


@dataclass(frozen=True)
class SizeKeys:
    """The config keys under which a family states each size. Several keys are synonyms.

    A size is derived if it has no key, is null, or is `optional` and absent: each head has its
    own K/V, the heads fill the hidden size, and an ungated FFN is four times the hidden size.
    """

    hidden: tuple[str, ...] = ("hidden_size",)
    layers: tuple[str, ...] = ("num_hidden_layers",)
    heads: tuple[str, ...] = ("num_attention_heads",)
    groups: tuple[str, ...] = (_GROUPS,)
    head_size: tuple[str, ...] = (_HEAD_SIZE,)
    ffn: tuple[str, ...] = ("intermediate_size",)
    vocabulary: tuple[str, ...] = ("vocab_size",)
    #: The number of rows of a learned position embedding.
    positions: tuple[str, ...] = ()
    gated: bool = True
    #: The keys that published configs leave out, and that need no look-up in transformers.
    #: An absent `TIED` means tied here, since transformers 4 saved that key only if it was false.
    optional: tuple[str, ...] = ()
    #: Adds the recurrent layers, if the family has them.
    read_mixers: Callable[[Config, ModelSizes], ModelSizes] | None = None
    #: Adds the experts and latent attention, if the family has them.
    read_experts: Callable[[Config, ModelSizes], ModelSizes] | None = None


def read(config: Config, keys: SizeKeys) -> ModelSizes:
    """Returns the sizes that `config` states under `keys`."""

    def size(names: tuple[str, ...], derived: int | None) -> int:
        if names and names[0] not in keys.optional:
            config.require_key(*names)
        return config.size(*names, default=derived)

    hidden = config.size(*keys.hidden)
    heads = config.size(*keys.heads, limit=limits.MAX_HEADS)
    if hidden < heads and not config.gives(*keys.head_size):
        raise ValueError(f"{config.file} has {heads} heads, but a hidden size of only {hidden}.")
    fields = {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_query_groups": size(keys.groups, derived=heads),
        "kv_channels": size(keys.head_size, derived=hidden // heads),
        "ffn_hidden_size": size(keys.ffn, derived=None if keys.gated else 4 * hidden),
        "gated_linear_unit": keys.gated,
        "vocab_size": config.size(*keys.vocabulary),
    }
    if keys.layers:  # Or else `read_mixers` counts them.
        fields["num_layers"] = config.size(*keys.layers, limit=limits.MAX_LAYERS)
    if TIED not in keys.optional:
        config.require_key(TIED)
    fields[TIED_FIELD] = config.switch(TIED, default=TIED in keys.optional)
    model = ModelSizes(fields, config.size(*keys.positions) * hidden if keys.positions else 0)
    for key in filter(config.__getitem__, ("num_nextn_predict_layers", "mtp_num_hidden_layers")):
        model = model.assuming(f"The layers of {key} are not trained.")
    model = keys.read_mixers(config, model) if keys.read_mixers else model
    return keys.read_experts(config, model) if keys.read_experts else model


def _experts_in_every_layer(config: Config, model: ModelSizes) -> ModelSizes:
    number = config.size("num_local_experts", "num_experts")
    return model.with_experts(
        number, model.shape.ffn, None, [1] * model.layers, config.size(_TOP_K)
    )


def _qwen_experts(config: Config, model: ModelSizes, has_shared: bool = False) -> ModelSizes:
    dense, every = config.layers("mlp_only_layers"), config.size("decoder_sparse_step")
    return model.with_experts(
        number=config.size("num_experts", "num_local_experts"),
        width=config.size("moe_intermediate_size"),
        shared_width=config.count("shared_expert_intermediate_size") if has_shared else None,
        kinds=((n + 1) % every == 0 and n not in dense for n in range(model.layers)),
        top_k=config.size(_TOP_K),
    )


def _qwen3_5_experts(config: Config, model: ModelSizes) -> ModelSizes:
    number, shared = config.size("num_experts"), config.count("shared_expert_intermediate_size")
    kinds = [1] * model.layers
    return model.with_experts(number, model.shape.ffn, shared, kinds, config.size(_TOP_K))


def _nemotron_experts(config: Config, model: ModelSizes) -> ModelSizes:
    if patterns.EXPERTS not in model.pattern:
        return model
    return model.changed(moe_latent_size=config.size_or_null("moe_latent_size")).with_experts(
        number=config.size("n_routed_experts", "num_local_experts"),
        width=config.size("moe_intermediate_size"),
        shared_width=config.size("moe_shared_expert_intermediate_size"),
        kinds=(kind == patterns.EXPERTS for kind in model.kinds),
        top_k=config.size(_TOP_K),
    )


def _experts_after_dense_layers(config: Config, model: ModelSizes) -> ModelSizes:
    # The model's remote code obeys this key, and transformers does not.
    config.as_written().require("moe_layer_freq", 1, None)
    config.require_key(_TOP_K)
    if not config.gives(_TOP_K):
        model = model.assuming(f"Each token is routed to 2 experts, since {_TOP_K} is not set.")
    width, dense = config.size("moe_intermediate_size"), config.count("first_k_dense_replace")
    return model.with_experts(
        number=config.size("n_routed_experts", "num_local_experts", "num_experts"),
        width=width,
        shared_width=width * config.count("n_shared_experts"),
        kinds=(n >= dense for n in range(model.layers)),
        top_k=config.size(_TOP_K, default=2),
    )


def _latent_attention_and_experts(config: Config, model: ModelSizes) -> ModelSizes:
    config.require_key("q_lora_rank")
    model = model.changed(
        multi_latent_attention=True,
        q_lora_rank=config.size_or_null("q_lora_rank"),
        kv_lora_rank=config.size("kv_lora_rank"),
        qk_head_dim=config.size("qk_nope_head_dim"),
        qk_pos_emb_head_dim=config.size("qk_rope_head_dim"),
        v_head_dim=config.size("v_head_dim"),
    )
    return _experts_after_dense_layers(config, model)


_MISTRAL = SizeKeys(optional=(_HEAD_SIZE,))
_QWEN3_5 = SizeKeys(read_mixers=mixer_keys.gated_delta_net)
_GPT2 = SizeKeys(
    hidden=("n_embd", "hidden_size"),
    layers=("n_layer", "num_hidden_layers"),
    heads=("n_head", "num_attention_heads"),
    groups=(),
    head_size=(),
    ffn=("n_inner",),
    positions=("n_positions", "max_position_embeddings"),
    gated=False,
    optional=("n_inner", TIED),
)

#: By `model_type`: the families that are converted, and two more whose experts read the same way.
KEYS = {
    "llama": SizeKeys(optional=(_HEAD_SIZE, _GROUPS)),
    "smollm3": SizeKeys(optional=(_HEAD_SIZE, TIED)),
    **dict.fromkeys(["mistral", "phi3", "qwen2"], _MISTRAL),
    **dict.fromkeys(["glm", "glm4", "qwen3"], SizeKeys()),
    **dict.fromkeys(["gemma", "gemma2", "gemma3_text"], SizeKeys(optional=(TIED,))),
    "gpt2": _GPT2,
    "bloom": replace(_GPT2, hidden=("hidden_size", "n_embed"), ffn=(), positions=()),
    "gpt_oss": SizeKeys(read_experts=_experts_in_every_layer),
    **dict.fromkeys(["mixtral", "olmoe"], replace(_MISTRAL, read_experts=_experts_in_every_layer)),
    "qwen2_moe": replace(_MISTRAL, read_experts=partial(_qwen_experts, has_shared=True)),
    "qwen3_moe": replace(_MISTRAL, read_experts=_qwen_experts),
    "qwen3_next": replace(_QWEN3_5, read_experts=partial(_qwen_experts, has_shared=True)),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5, ffn=("moe_intermediate_size",), read_experts=_qwen3_5_experts
    ),
    "nemotron_h": SizeKeys(
        layers=(), gated=False, read_mixers=mixer_keys.mamba, read_experts=_nemotron_experts
    ),
    "glm4_moe": replace(_MISTRAL, read_experts=_experts_after_dense_layers),
    **dict.fromkeys(
        ["deepseek_v2", "deepseek_v3"],
        SizeKeys(groups=(), head_size=(), read_experts=_latent_attention_and_experts),
    ),
}
#: The model types that transformers knows under another name.
ALIASES = {"kimi_k2": "deepseek_v3"}
