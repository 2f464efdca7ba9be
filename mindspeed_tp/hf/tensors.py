"""The tensors of Megatron's model, and the keys of its checkpoints.

A checkpoint stacks a layer's experts under one key. It stacks the layers too, if they are alike.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from mindspeed_tp.hf import norm_keys
from mindspeed_tp.hf.architecture import Architecture
from mindspeed_tp.layout import patterns

Shapes = dict[str, tuple[int, ...]]

LAYERS, MTP_LAYERS = "decoder.layers.", "mtp.layers."
WORDS, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
# Inside a layer
ATTENTION, MLP, ROUTER = "self_attention.", "mlp.", "mlp.router."
EXPERTS, SHARED = "mlp.experts.experts.", "mlp.shared_experts."
MAMBA = "mixer."
#: Where a layer keeps each kind of mixer.
_MIXERS = {patterns.GATED_DELTA_NET: ATTENTION, patterns.MAMBA: MAMBA}
_CONVOLVED = ("query", "key", "value", "x", "B", "C")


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


def mtp_layers_in(keys: Iterable[str]) -> int:
    return len({key.split(".")[2] for key in keys if key.startswith(MTP_LAYERS)})


def as_te_stores(name: str, model: Architecture, kind: str) -> str:
    """Returns a layer tensor's name under TE's spec, which fuses norms into the next linear."""
    fused = norm_keys.LATENT_NORMS if model.sizes.shape.latent else (norm_keys.ATTENTION_NORM,)
    if kind[0] in _MIXERS:
        fused = (("input_layernorm.", f"{_MIXERS[kind[0]]}in_proj.layer_norm_"),)
    for names in fused if patterns.EXPERTS in kind else (*fused, norm_keys.MLP_NORM):
        name = name.replace(*names)
    return name


def sections_of(name: str, model: Architecture) -> dict[str, int]:
    """Returns the rows of each section, if a checkpoint stores this layer tensor in sections."""
    is_convolution = ".conv1d." in name
    if not (is_convolution or name.endswith(".in_proj.weight")):
        return {}
    (mixer,) = model.sizes.shape.mixers
    return {
        each: n for each, n in mixer.sections.items() if each in _CONVOLVED or not is_convolution
    }


def outside_the_layers(model: Architecture) -> Shapes:
    shape = model.sizes.shape
    assert shape.vocabulary is not None
    shapes: Shapes = {WORDS: (shape.vocabulary, shape.hidden)}
    if model["position_embedding_type"] == "learned_absolute":
        rows = model["max_sequence_length"]
        shapes["embedding.position_embeddings.weight"] = (rows, shape.hidden)
    if model.extras.embedding_norm:
        shapes |= _norm(model, "embedding.finish.norm.", shape.hidden)
    final = "decoder.final_norm." if model.sizes.pattern else "decoder.final_layernorm."
    shapes |= _norm(model, final, shape.hidden)
    return shapes if model.sizes.tied else shapes | {OUTPUT: shapes[WORDS]}


def in_a_layer(model: Architecture, kind: str) -> Shapes:
    """Returns a layer's shapes by the local spec's names. An expert's shape is given once.

    `kind` has the symbols of its blocks.
    """
    shape, shapes, norms = model.sizes.shape, {}, []
    if patterns.ATTENTION in kind:
        shapes = _latent_attention(model) if shape.latent else _attention(model)
    elif kind[0] in _MIXERS:
        shapes = _mixer(model, _MIXERS[kind[0]])
    if shapes:
        norms.append("input_layernorm.")
    if kind[-1] in (patterns.MLP, patterns.EXPERTS):
        norms.append("pre_mlp_layernorm.")
    if model.extras.output_norms:
        norms += ["post_self_attn_layernorm.", "post_mlp_layernorm."]
    for stem in norms:
        shapes |= _norm(model, stem, shape.hidden)
    if patterns.MLP in kind:
        shapes |= _mlp(model, MLP, shape.ffn, shape.hidden)
    return shapes | _experts(model) if patterns.EXPERTS in kind else shapes


def around_an_mtp_layer(model: Architecture) -> Shapes:
    hidden = model.sizes.shape.hidden
    norms = (f"{name}.weight" for name in ("enorm", "hnorm", "final_layernorm"))
    return dict.fromkeys(norms, (hidden,)) | _linear("eh_proj.", hidden, 2 * hidden)


def _mixer(model: Architecture, stem: str) -> Shapes:
    hidden, (mixer,) = model.sizes.shape.hidden, model.sizes.shape.mixers
    channels = sum(sections_of(".conv1d.", model).values())
    shapes = _linear("in_proj.", sum(mixer.sections.values()), hidden)
    shapes["conv1d.weight"] = (channels, 1, mixer.convolution)
    shapes |= {"A_log": (mixer.heads,), "dt_bias": (mixer.heads,)}
    if stem == MAMBA:
        shapes |= {"conv1d.bias": (channels,), "D": (mixer.heads,), "norm.weight": (mixer.inner,)}
    else:
        shapes["out_norm.weight"] = (mixer.head_size,)
    shapes |= _linear("out_proj.", hidden, mixer.inner)
    return {stem + name: shape for name, shape in shapes.items()}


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
        shapes |= _mlp(model, SHARED, experts.shared_width, hidden)
    if model["moe_shared_expert_gate"]:
        shapes[f"{SHARED}gate_weight"] = (1, hidden)
    if latent := experts.latent_size:
        shapes |= _linear(f"{MLP}fc1_latent_proj.", latent, hidden)
        shapes |= _linear(f"{MLP}fc2_latent_proj.", hidden, latent)
    return shapes | _mlp(model, EXPERTS, experts.width, latent or hidden)


def _mlp(model: Architecture, stem: str, width: int, inputs: int) -> Shapes:
    gated, bias = model.sizes.shape.gated, model["add_bias_linear"]
    first = _linear(f"{stem}linear_fc1.", width * (1 + gated), inputs, bias)
    return first | _linear(f"{stem}linear_fc2.", inputs, width, bias)


def _linear(stem: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    return {f"{stem}weight": (outputs, inputs)} | ({f"{stem}bias": (outputs,)} if bias else {})


def _norm(model: Architecture, stem: str, width: int) -> Shapes:
    leaves = ("weight", "bias") if model["normalization"] == "LayerNorm" else ("weight",)
    return {stem + leaf: (width,) for leaf in leaves}
