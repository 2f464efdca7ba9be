"""Sparse attention, as DeepSeek-V3.2 and GLM-5 have it: latent attention behind an indexer.

Every rank has the whole indexer, and the core attention takes any number of whole heads. So the
layer is split as latent attention is, and Megatron's own code computes it.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp.layers.like_te.linear import ReplicatedLinear
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layout import Split
from mindspeed_tp_patches.engine import Call, patch, temporary, versions
from mindspeed_tp_patches.policy import own_attention
from mindspeed_tp_patches.shards import latent_attention, mappings
from mindspeed_tp_patches.upstream_fixes import permalink

PACKAGE = "megatron.core.transformer.experimental_attention_variant"
DSA, ABSORBED = f"{PACKAGE}.dsa", f"{PACKAGE}.absorbed_mla"
SCOPE: dict[str, Any] = {
    "part": "sparse attention",
    "on_import": True,
    "releases": versions.HAS_SPARSE_ATTENTION,
}
OF_ABSORBED = SCOPE | {"releases": versions.SPARSE_ATTENTION_IS_ABSORBED}
EQUAL_ROWS = "It takes the sequence to be a rank's rows times the TP size."

own_attention.CORES_FOR_ANY_HEADS.add(f"{DSA}.DSAttention")


@patch(
    f"{ABSORBED}:AbsorbedMLASelfAttention.__init__",
    reason="It gives every rank the same number of heads, and needs TE's linears.",
    **OF_ABSORBED,
)
def build_absorbed(call: Call, layer: Any, config: TransformerConfig) -> None:
    from megatron.core.transformer.experimental_attention_variant import absorbed_mla

    with temporary.attributes(absorbed_mla, **{} if has_te() else {"TELinear": ReplicatedLinear}):
        latent_attention.build_latent_attention(call, layer, config)


@patch(f"{ABSORBED}:{mappings.GATHER_ROWS}", only_here=True, reason=mappings.KNOWN, **OF_ABSORBED)
def gather_latents(call: Call, input_: Tensor, group: Any) -> Tensor:
    return mappings.gather_recorded_rows(call, input_, group, None)


class _RanksOf(int):
    """A TP size that gives an uneven sequence's true length, when rows are multiplied by it."""

    length: int

    def __rmul__(self, rows: int) -> int:
        return self.length


@patch(f"{ABSORBED}:AbsorbedMLASelfAttention.forward", reason=EQUAL_ROWS, **OF_ABSORBED)
def run_absorbed(call: Call, layer: Any, hidden_states: Tensor) -> object:
    if (split := _uneven_split(layer.config, hidden_states, layer.pg_collection.tp)) is None:
        return call()
    ranks = _RanksOf(split.ranks)  # Only an assertion takes that product.
    ranks.length = split.total
    config = config_with(layer.config, tensor_model_parallel_size=ranks)
    with sequence.recorded(split), temporary.attributes(layer, config=config):
        return call()


@patch(f"{DSA}:DSAttention.forward", reason=EQUAL_ROWS, **SCOPE)
def attend(call: Call, core: Any, x: Tensor, qr: Tensor) -> Tensor:
    """Gathers the indexer's two inputs, `[rows, ...]`, and runs as without sequence parallelism."""
    indexer = core.indexer  # None in a layer that takes an earlier layer's choice of keys.
    group = (indexer or core).pg_collection.tp
    if (split := _uneven_split(core.config, x, group)) is None:
        return call()

    def whole(rows: Tensor) -> Tensor:
        if indexer is None:  # Only the shape is read.
            return rows.new_empty(()).expand(split.total, *rows.shape[1:])
        return functions.gather(rows.detach(), split, group)

    with ExitStack() as stack:
        for part in filter(None, (core, indexer)):
            # Not on a copy, since layers hand their choice of keys on through the config.
            stack.enter_context(temporary.attributes(part.config, sequence_parallel=False))
        return call(x=whole(x), qr=whole(qr))


def _uneven_split(config: TransformerConfig, rows: Tensor, group: Any) -> Split | None:
    is_split = config.sequence_parallel and mappings.peers(group)
    return sequence.uneven_split_of_local(rows, group) if is_split else None


@patch(
    f"{DSA}:rotate_activation",
    only_here=True,
    reason="It needs bf16, and a CUDA kernel.",
    **SCOPE,
)
def rotate(call: Call, x: Tensor) -> Tensor:
    """Queries and keys get the same rotation, so leaving it out changes none of their products."""
    from megatron.core.transformer.experimental_attention_variant import dsa

    has_kernel = dsa.hadamard_transform is not None and x.dtype == torch.bfloat16
    return call() if has_kernel else x


@patch(
    f"{DSA}:DSAIndexer.__init__",
    reason="Each rank has the indexer's whole gradient, which sequence parallelism then adds up.",
    upstream=permalink("core/transformer/experimental_attention_variant/dsa.py", 410),
    **SCOPE | {"releases": versions.SUMS_THE_INDEXERS_GRADIENTS},
)
def build_indexer(call: Call, indexer: Any) -> None:
    call()
    for parameter in indexer.parameters():
        parameter.average_gradients_across_tp_domain = True
