"""How `transformers` reads the sizes of each dense model type that `plan` can count.

tests_extend/unit_tests/test_plan_counts.py builds every one of them, and compares.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from mindspeed_tp.hf.config import Config
from mindspeed_tp.hf.sizes.model import ModelSizes


@dataclass(frozen=True)
class SizeKeys:
    """Each size has the keys that give it. With none, the family derives it or lacks it."""

    hidden: tuple[str, ...] = ("hidden_size",)
    layers: tuple[str, ...] = ("num_hidden_layers",)
    heads: tuple[str, ...] = ("num_attention_heads",)
    groups: tuple[str, ...] = ("num_key_value_heads",)
    head_size: tuple[str, ...] = ("head_dim",)
    ffn: tuple[str, ...] = ("intermediate_size",)
    vocabulary: tuple[str, ...] = ("vocab_size",)
    #: The rows of a learned position embedding.
    positions: tuple[str, ...] = ()
    gated: bool = True

    # For keys that a config leaves out. Null is not the same: it makes the family derive the size.
    default_groups: int | None = None
    default_head_size: int | None = None
    default_positions: int | None = None
    #: For the main sizes that its published configs leave out.
    defaults: dict[str, int] = field(default_factory=dict)
    tied: bool = False
    #: Whether the FFN is four times the hidden size, unless a key says otherwise.
    derives_ffn: bool = False

    #: Applies what only this family has, or refuses it.
    correct: Callable[[Config, ModelSizes], ModelSizes] | None = None


def _with_groups(model: ModelSizes, groups: int) -> ModelSizes:
    return replace(model, shape=replace(model.shape, groups=groups))


def _multi_query(config: Config, model: ModelSizes) -> ModelSizes:
    return _with_groups(model, 1 if config.switch("multi_query", True) else model.shape.heads)


def _falcon(config: Config, model: ModelSizes) -> ModelSizes:
    return model if config.switch("new_decoder_architecture") else _multi_query(config, model)


def _dense_before_logits(config: Config, model: ModelSizes) -> ModelSizes:
    return replace(model, replicated=model.replicated + model.shape.hidden**2)


def _bert(config: Config, model: ModelSizes) -> ModelSizes:
    types = config.size("type_vocab_size", default=2)
    model = replace(model, replicated=model.replicated + types * model.shape.hidden)
    return _dense_before_logits(config, model)


def _opt(config: Config, model: ModelSizes) -> ModelSizes:
    width = config.size("word_embed_proj_dim", default=model.shape.hidden)
    if width != model.shape.hidden:
        raise config.refusal(f"embeddings not as wide as hidden_size (word_embed_proj_dim={width})")
    return model


def _mpt(config: Config, model: ModelSizes) -> ModelSizes:
    """MPT's own code obeys these two keys and `transformers` does not, so the count is open."""
    if (ratio := config.values.get("expansion_ratio")) not in (None, 4):
        raise config.refusal(f"expansion_ratio={ratio}")
    attention = config.values.get("attn_config")
    kind = attention.get("attn_type") if isinstance(attention, dict) else None
    if kind not in (None, "multihead_attention"):
        raise config.refusal(f"attn_type={kind}")
    return model


def _helium(config: Config, model: ModelSizes) -> ModelSizes:
    """Its output projection is square, whatever the heads are."""
    if model.shape.heads * model.shape.head_size != model.shape.hidden:
        raise config.refusal(
            f"heads that do not fill hidden_size (head_dim={model.shape.head_size})"
        )
    return model


def _dense_granite(config: Config, model: ModelSizes) -> ModelSizes:
    """Without experts and Mamba layers, each layer is attention and a shared MLP."""
    attention_only = [[kind] * model.layers for kind in ("attention", "full_attention")]
    layer_types, experts = map(config.values.get, ("layer_types", "num_local_experts"))
    if layer_types not in attention_only or experts != 0:
        raise config.refusal("experts or recurrent layers (model_type granitemoehybrid)")
    ffn = config.size("shared_intermediate_size", default=1024)
    return replace(model, shape=replace(model.shape, ffn=ffn))


def _never_tied(config: Config, model: ModelSizes) -> ModelSizes:
    return replace(model, tied=False)


def _llama(groups: int | None = None, head_size: int | None = None, tied: bool = False) -> SizeKeys:
    return SizeKeys(default_groups=groups, default_head_size=head_size, tied=tied)


_UNGATED = SizeKeys(gated=False)
_NEOX = SizeKeys(groups=(), head_size=(), gated=False)
_BERT = replace(
    _NEOX, positions=("max_position_embeddings",), default_positions=512, tied=True, correct=_bert
)
_GPTJ = replace(
    _NEOX,
    hidden=("n_embd", "hidden_size"),
    layers=("n_layer", "num_hidden_layers"),
    heads=("n_head", "num_attention_heads"),
    ffn=("n_inner",),
    derives_ffn=True,
)
_GPT2 = replace(
    _GPTJ, positions=("n_positions", "max_position_embeddings"), default_positions=1024, tied=True
)

DENSE_FAMILIES = {
    "apertus": _UNGATED,
    "arcee": _UNGATED,
    "bert": _BERT,
    "biogpt": replace(_BERT, default_positions=1024, correct=None),
    "bitnet": _llama(groups=5),
    "bloom": replace(_GPTJ, hidden=("hidden_size", "n_embed"), ffn=(), tied=True),
    "camembert": _BERT,
    "codegen": _GPTJ,
    "cohere": _llama(tied=True),
    "cohere2": _llama(tied=True),
    "cohere_compass_text": _llama(tied=True),
    "cwm": _llama(groups=8, head_size=128),
    "data2vec-text": _BERT,
    "diffllama": _llama(),
    "emu3_text_model": _llama(groups=8),
    "ernie": _BERT,
    "ernie4_5": _llama(groups=2, head_size=128, tied=True),
    "exaone": replace(_llama(groups=8), layers=("num_hidden_layers", "num_layers")),
    "exaone4": _llama(groups=32),
    "falcon": replace(
        _NEOX,
        hidden=("hidden_size", "n_embed"),
        groups=("num_kv_heads",),
        ffn=("ffn_hidden_size",),
        derives_ffn=True,
        tied=True,
        correct=_falcon,
    ),
    "gemma": _llama(groups=16, head_size=256, tied=True),
    "gemma2": _llama(groups=4, head_size=256, tied=True),
    "gemma3_text": replace(
        _llama(groups=4, head_size=256, tied=True),
        defaults={"num_attention_heads": 8, "vocab_size": 262_208},
    ),
    "glm": _llama(groups=2, head_size=128),
    "glm4": _llama(groups=2, head_size=128),
    "gpt-sw3": _GPT2,
    "gpt2": _GPT2,
    "gpt_bigcode": replace(_GPT2, correct=_multi_query),
    "gpt_neox": _NEOX,
    "gptj": _GPTJ,
    "granite": _llama(),
    "granite_swa": _llama(groups=4, tied=True),
    "granitemoehybrid": SizeKeys(correct=_dense_granite),
    "helium": replace(_llama(groups=20, head_size=128), correct=_helium),
    "hunyuan_v1_dense": _llama(),
    "hyperclovax": _llama(),
    "internlm3": _llama(groups=2, head_size=128),
    "iquestcoder": _llama(groups=8, head_size=128),
    "jais2": _UNGATED,
    "llama": _llama(),
    "megatron-bert": _BERT,
    "ministral": _llama(groups=8),
    "ministral3": _llama(groups=8, head_size=128),
    "mistral": _llama(groups=8),
    # Its cross-attention layers have the sizes of its self-attention layers.
    "mllama_text_model": SizeKeys(head_size=(), default_groups=8, correct=_never_tied),
    "modernbert-decoder": replace(_NEOX, gated=True, tied=True, correct=_dense_before_logits),
    "mpt": replace(
        _GPTJ,
        hidden=("d_model", "hidden_size"),
        layers=("n_layers", "num_hidden_layers"),
        heads=("n_heads", "num_attention_heads"),
        ffn=(),
        tied=True,
        correct=_mpt,
    ),
    "nanochat": _UNGATED,
    "nemotron": _UNGATED,
    "olmo": _llama(),
    "olmo2": _llama(),
    "olmo3": _llama(),
    "opt": replace(_BERT, ffn=("ffn_dim",), default_positions=2048, correct=_opt),
    "persimmon": _NEOX,
    "phi": _UNGATED,
    "phi3": _llama(),
    "qwen2": _llama(groups=32),
    "qwen3": _llama(groups=32, head_size=128),
    "roberta": _BERT,
    "roberta-prelayernorm": _BERT,
    "seed_oss": _llama(groups=8, head_size=128),
    "smollm3": _llama(groups=4, tied=True),
    "stablelm": SizeKeys(head_size=(), default_groups=32),
    "starcoder2": SizeKeys(gated=False, default_groups=2, tied=True),
    "vaultgemma": _llama(groups=4, head_size=256, tied=True),
    "xlm-roberta": _BERT,
    "xlm-roberta-xl": replace(_BERT, default_positions=514),
}

#: For a model type that is in no table: a Llama, under the names that remote code often uses.
UNKNOWN = SizeKeys(
    hidden=("hidden_size", "n_embd", "n_embed", "d_model"),
    layers=("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    heads=("num_attention_heads", "n_head", "n_heads"),
    groups=("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"),
    head_size=("head_dim", "kv_channels"),
    ffn=("intermediate_size", "ffn_hidden_size", "n_inner", "ffn_dim"),
    vocabulary=("vocab_size", "padded_vocab_size"),
)
