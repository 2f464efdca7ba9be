"""The tensors of Megatron's model, and the keys of its checkpoints.

A checkpoint stacks a layer's experts under one key. It stacks the layers too, if they are alike.
"""

from __future__ import annotations

import re

from mindspeed_tp.hf import norm_keys
from mindspeed_tp.hf.architecture import Architecture

Shapes = dict[str, tuple[int, ...]]

LAYERS = "decoder.layers."
WORDS, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
# Inside a layer
ATTENTION, MLP, ROUTER = "self_attention.", "mlp.", "mlp.router."
EXPERTS, SHARED = "mlp.experts.experts.", "mlp.shared_experts."


def require_shapes(found: Shapes, expected: Shapes, message: str) -> None:
    """Raises with `message` and the first few differences, if there are any."""
    problems = [
        f"{name} is {found.get(name, 'absent')}, not {expected.get(name, 'absent')}"
        for name in sorted(expected.keys() | found.keys())
        if found.get(name) != expected.get(name)
    ]
    if problems:
        raise ValueError(f"{message}: {'; '.join(problems[:4])}.")


def names_its_layer(key: str) -> bool:
    return re.match(rf"{re.escape(LAYERS)}\d", key) is not None


def stacked_axes(key: str) -> int:
    """Counts the leading axes of a checkpoint's tensor that run over layers or experts."""
    return (key.startswith(LAYERS) and not names_its_layer(key)) + (f".{EXPERTS}" in key)


def as_te_stores(name: str, model: Architecture, has_experts: bool) -> str:
    """Returns a layer tensor's name under TE's spec, which fuses norms into the next linear."""
    fused = norm_keys.LATENT_NORMS if model.sizes.shape.latent else (norm_keys.ATTENTION_NORM,)
    for names in fused if has_experts else (*fused, norm_keys.MLP_NORM):
        name = name.replace(*names)
    return name


def outside_the_layers(model: Architecture) -> Shapes:
    shape = model.sizes.shape
    assert shape.vocabulary is not None
    shapes: Shapes = {WORDS: (shape.vocabulary, shape.hidden)}
    if model["position_embedding_type"] == "learned_absolute":
        rows = model["max_sequence_length"]
        shapes["embedding.position_embeddings.weight"] = (rows, shape.hidden)
    if model.extras.embedding_norm:
        shapes |= _norm(model, "embedding.finish.norm.", shape.hidden)
    shapes |= _norm(model, "decoder.final_layernorm.", shape.hidden)
    return shapes if model.sizes.tied else shapes | {OUTPUT: shapes[WORDS]}


def in_a_layer(model: Architecture, has_experts: bool) -> Shapes:
    """Returns a layer's shapes by the local spec's names. An expert's shape is given once."""
    shape, norms = model.sizes.shape, ["input_layernorm.", "pre_mlp_layernorm."]
    if model.extras.output_norms:
        norms += ["post_self_attn_layernorm.", "post_mlp_layernorm."]
    shapes = _latent_attention(model) if shape.latent else _attention(model)
    for stem in norms:
        shapes |= _norm(model, stem, shape.hidden)
    return shapes | (_experts(model) if has_experts else _mlp(model, MLP, shape.ffn))


def _attention(model: Architecture) -> Shapes:
    shape, bias = model.sizes.shape, model["add_bias_linear"]
    qkv_bias, features = bias or model["add_qkv_bias"], shape.heads * shape.head_size
    shapes = _linear(f"{ATTENTION}linear_qkv.", shape.qkv_rows, shape.hidden, qkv_bias)
    shapes |= _linear(f"{ATTENTION}linear_proj.", shape.hidden, features, bias)
    if model["qk_layernorm"]:
        shapes |= _norm(model, f"{ATTENTION}q_layernorm.", shape.head_size)
        shapes |= _norm(model, f"{ATTENTION}k_layernorm.", shape.head_size)
    if model["softmax_type"] == "learnable":
        shapes[f"{ATTENTION}core_attention.softmax_offset"] = (shape.heads,)
    return shapes


def _latent_attention(model: Architecture) -> Shapes:
    shape, rank = model.sizes.shape, model["kv_lora_rank"]
    query, key_value, value = (shape.heads * width for width in shape.widths_per_head)
    if query_rank := model["q_lora_rank"]:
        shapes = _linear(f"{ATTENTION}linear_q_down_proj.", query_rank, shape.hidden)
        shapes |= _norm(model, f"{ATTENTION}q_layernorm.", query_rank)
        shapes |= _linear(f"{ATTENTION}linear_q_up_proj.", query, query_rank)
    else:
        shapes = _linear(f"{ATTENTION}linear_q_proj.", query, shape.hidden)
    down = rank + model["qk_pos_emb_head_dim"]
    shapes |= _linear(f"{ATTENTION}linear_kv_down_proj.", down, shape.hidden)
    shapes |= _norm(model, f"{ATTENTION}kv_layernorm.", rank)
    shapes |= _linear(f"{ATTENTION}linear_kv_up_proj.", key_value, rank)
    return shapes | _linear(f"{ATTENTION}linear_proj.", shape.hidden, value)


def _experts(model: Architecture) -> Shapes:
    hidden, experts = model.sizes.shape.hidden, model.sizes.shape.experts
    assert experts is not None
    shapes = _linear(ROUTER, experts.number, hidden, model["add_bias_linear"])
    if model["moe_router_enable_expert_bias"]:
        shapes[f"{ROUTER}expert_bias"] = (experts.number,)
    if experts.shared_width:
        shapes |= _mlp(model, SHARED, experts.shared_width)
    if model["moe_shared_expert_gate"]:
        shapes[f"{SHARED}gate_weight"] = (1, hidden)
    return shapes | _mlp(model, EXPERTS, experts.width)


def _mlp(model: Architecture, stem: str, width: int) -> Shapes:
    shape, bias = model.sizes.shape, model["add_bias_linear"]
    first = _linear(f"{stem}linear_fc1.", width * (1 + shape.gated), shape.hidden, bias)
    return first | _linear(f"{stem}linear_fc2.", shape.hidden, width, bias)


def _linear(stem: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    return {f"{stem}weight": (outputs, inputs)} | ({f"{stem}bias": (outputs,)} if bias else {})


def _norm(model: Architecture, stem: str, width: int) -> Shapes:
    leaves = ("weight", "bias") if model["normalization"] == "LayerNorm" else ("weight",)
    return {stem + leaf: (width,) for leaf in leaves}
