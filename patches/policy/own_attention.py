"""Decides how attention that contains a user's or a framework's code is split.

Such code was written for equal shards, so it keeps stock's split wherever that works. Elsewhere
`shards/own_qkv.py` and `shards/own_core.py` run it.
"""

from __future__ import annotations

from typing import Any

from megatron.core.extensions import transformer_engine as te
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import Attention, SelfAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch.nn import Module

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.unfused_attention import LocalAttentionForTE
from mindspeed_tp.layout import options, refusals
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp_patches.engine import registry, versions
from mindspeed_tp_patches.policy import specs

#: Every norm of these packages treats each head by itself.
_LIBRARIES = ("megatron.core.", "torch.", "transformer_engine.", "apex.", "mindspeed_tp")
#: The children of Megatron's attention that have a split of their own.
_STOCK_PARTS = ("core_attention", "linear_qkv", "linear_q_down_proj", "linear_kv_down_proj")
#: The reasons for the unaligned layers that only our core attention can satisfy.
_NEED_OUR_ATTENTION = {
    options.ALIBI,
    options.SOFT_CAP,
    options.LATENT_ATTENTION,
    options.CONTEXT_PARALLELISM,
}
#: Megatron's core attentions that take any number of whole heads as they are, by their full names.
CORES_FOR_ANY_HEADS: set[str] = set()


def takes_any_heads(core: Any) -> bool:
    return isinstance(core, type) and f"{core.__module__}.{core.__name__}" in CORES_FOR_ANY_HEADS


def is_replaced(core: object) -> bool:
    """Whether the spec of a core attention names a class for which we have one of our own."""
    of_te = (te.TEDotProductAttention,) if has_te() else ()
    return specs.class_in(core) in (DotProductAttention, LocalAttentionForTE, *of_te)


def forms_own_qkv(kind: Any, stock: Any = SelfAttention) -> bool:
    method = kind.get_query_key_value_tensors
    return method is not stock.get_query_key_value_tensors and not registry.is_patched(method)


def needs_all_heads(kind: type, submodules: object, decision: Unaligned) -> bool:
    """Whether a class of self-attention has to form its queries, keys and values as on one rank."""
    has_own_code = forms_own_qkv(kind) or bool(_unknown_norms(submodules, decision))
    return has_own_code and not _suits_stock(kind, decision)


def keeps_stock_split(module: Attention, stock: Any, submodules: Any, decision: Unaligned) -> bool:
    """Returns whether user code in `module` needs the constructor of `stock` to run unchanged."""
    if forms_own_qkv(type(module), stock):
        require_stock_split(module, decision)
        return True
    core = submodules.core_attention
    is_known = is_replaced(core) or takes_any_heads(specs.class_in(core))
    has_own_code = not is_known or bool(_unknown_norms(submodules, decision))
    return has_own_code and _suits_stock(type(module), decision)


def require_stock_split(module: Attention, decision: Unaligned) -> None:
    if not _suits_stock(type(module), decision):
        name = f"attention={type(module).__name__}"
        raise refusals.refusal("own_attention", decision.reasons, name)


def _suits_stock(kind: Any, decision: Unaligned) -> bool:
    shape, ranks = decision.shape, decision.reasons.ranks
    can_share = ranks % shape.groups == 0 and versions.RANKS_CAN_SHARE_A_GROUP.hold()
    if shape.output_gate and not versions.SPLITS_GATES_OF_SHARED_GROUPS.hold():
        can_share &= not registry.is_patched(kind.get_query_key_value_tensors)
    widths = [shape.heads * width for width in shape.widths_per_head]
    widths += [] if shape.latent else [shape.qkv_rows]
    divides = shape.heads % ranks == 0 and (shape.groups % ranks == 0 or can_share)
    divides &= not any(width % (ranks * decision.unit) for width in widths)
    return divides and not _NEED_OUR_ATTENTION.intersection(decision.reasons.items)


def check_core_options(config: TransformerConfig, decision: Unaligned, name: str) -> None:
    """Refuses a custom core attention beside an option that only ours has on these heads."""
    splits_over_cp = config.context_parallel_size > 1 and "a2a" in str(config.cp_comm_type)
    if _NEED_OUR_ATTENTION.intersection(decision.reasons.items) or splits_over_cp:
        raise refusals.refusal("other_layers", decision.reasons, name)
    if decision.layout.attention.splits_heads and config.attention_dropout:
        raise refusals.refusal("dropout_in_head_groups", decision.reasons, name)


def check_norms(holder: object, decision: Unaligned) -> None:
    """Refuses a query or key norm that may span several heads, and would get only some of them.

    `holder` is an attention, or its spec's submodules. A spec's factories are skipped, since
    only the norms that they build can be checked.
    """
    for name, kind in _unknown_norms(holder, decision).items():
        if isinstance(kind, type) and issubclass(kind, Module):
            raise refusals.refusal("own_head_norm", decision.reasons, f"{name}={kind.__name__}")


def check_added_linears(module: Attention, decision: Unaligned) -> None:
    """Refuses a subclass's linear that has features for each head, but is not split by head."""
    heads, count = decision.layout.attention, decision.shape.heads
    for name, child in module.named_children():
        spec = parameters.weight_spec(child)
        if name in _STOCK_PARTS or not spec or getattr(child, "gather_output", False):
            continue
        split = spec.split
        if split.total % count == 0 and split != heads.features(split.total // count):
            raise specs.foreign_layer(name, type(child), decision.reasons)


def _unknown_norms(holder: object, decision: Unaligned) -> dict[str, object]:
    """Returns the query and key norms (classes or factories) that may span several heads."""
    layout = decision.layout
    divides = layout.shape.groups % layout.ranks == 0 and layout.attention.heads.even
    if divides or layout.shape.latent:  # MLA applies its norms before the heads are formed.
        return {}
    norms = {n: specs.class_in(getattr(holder, n, None)) for n in ("q_layernorm", "k_layernorm")}
    kinds = {n: type(norm) if isinstance(norm, Module) else norm for n, norm in norms.items()}
    return {name: kind for name, kind in kinds.items() if kind and not _is_per_head(kind)}


def _is_per_head(kind: Any) -> bool:
    """Returns whether a norm treats each head separately, going by who defines its `forward`."""
    source = next((each for each in getattr(kind, "__mro__", ()) if "forward" in vars(each)), kind)
    is_known = str(getattr(source, "__module__", "")).startswith(_LIBRARIES)
    return getattr(kind, "normalizes_each_head", is_known)
