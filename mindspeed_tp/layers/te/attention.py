"""Transformer Engine's (TE) core attention, for any range of query heads."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import accumulate, groupby
from math import gcd
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from transformer_engine.pytorch import fp8_autocast

from mindspeed_tp import environment
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.attention import UnalignedDotProductAttention, repeat_groups
from mindspeed_tp.layers.mask_rules import MaskRules
from mindspeed_tp.layers.sharded import config_with, nominal_sizes
from mindspeed_tp.layout import ModelLayout
from mindspeed_tp.layout.load_balancing import Task
from mindspeed_tp.layout.queries import Document
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.ops.attention.documents import one_by_one
from mindspeed_tp.ops.attention.masks import EVERYTHING, Mask, Window, cached_for
from mindspeed_tp.ops.parts import rows_of


class UnalignedTEDotProductAttention(TEDotProductAttention):
    """Runs TE's attention kernels on this rank's query heads, however many.

    TE's fused kernels would ignore a mask tensor, so calls that need one go to `by_torch`.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layout: ModelLayout,
        rules: Callable[[Window | None], MaskRules],
        reasons: Reasons,
        *,
        pg_collection: ProcessGroupCollection,
        **options: Any,
    ) -> None:
        heads = layout.attention.heads_by_rank[pg_collection.tp.rank()]
        groups = sum(_copies(layout.attention.group_sizes(heads)))
        nominal = config_with(
            config,
            **nominal_sizes(layout.ranks, num_attention_heads=len(heads), num_query_groups=groups),
            window_size=None,
            # TE requires this to match its environment variable. It does not change the result.
            apply_query_key_layer_scaling=bool(int(os.getenv("NVTE_APPLY_QK_LAYER_SCALING", "0"))),
        )
        super().__init__(nominal, pg_collection=pg_collection, **options)
        self.config = config
        self.by_torch = UnalignedDotProductAttention(
            config, layout, rules, reasons, pg_collection=pg_collection, **options
        )
        self.layout, self.softmax_offset = layout.attention, self.by_torch.softmax_offset
        del self.by_torch.softmax_offset
        parameters.register(self, parameters.specs_of(self.by_torch))

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """Maps `[sequence, batch, heads, size]` inputs to `[sequence, batch, heads x size]`."""
        # A plain attribute: as a parameter of both modules, the sinks would be saved twice.
        object.__setattr__(self.by_torch, "softmax_offset", self.softmax_offset)
        inputs = query, key, value, attention_mask, attn_mask_type, attention_bias
        return self.by_torch.forward(*inputs, packed_seq_params, kernels=self._on_te)

    def _on_te(
        self,
        mask: Mask,
        task: Task,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if not _te_takes(mask, task.documents):
            _warn_of_torchs_attention()
            return self.by_torch.on_torch(mask, task, query, key, value, sinks)
        copies = _copies(self.layout.group_sizes(task.heads))
        key, value = repeat_groups(key, copies), repeat_groups(value, copies)
        # A part of a document has more keys than queries, and needs a call of its own.
        runs = [tuple(run) for _, run in groupby(task.documents, lambda e: _is_whole(e) or e)]
        rows = [sum(each.rows for each in run) for run in runs]
        keys = [_keys_of(run, len(key)) for run in runs]
        queries = query.split(rows) if len(runs) > 1 else [query]
        pieces = runs, queries, rows_of(key, keys), rows_of(value, keys)
        with self._for_these_heads(mask.reach, sum(copies), sinks):
            outputs = list(map(self._attend_documents, *pieces))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _attend_documents(
        self, documents: tuple[Document, ...], query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Attends within each document, in one call to TE.

        TE's backends differ on padding, so it is passed as tokens that the causal mask hides.
        """
        if len(documents) == 1:
            alone = documents[0].moved(-documents[0].keys.start)
            return one_by_one(query, key, value, [alone], lambda q, k, v, _: self._call(q, k, v))
        gapless, is_padding = cached_for(
            (), documents, lambda: _without_gaps(documents, query.device)
        )
        if missing := len(query) - len(key):  # the keys of the last document's padding
            key, value = (F.pad(each, (0, 0, 0, 0, 0, 0, 0, missing)) for each in (key, value))
        output = self._call(query[:, 0], key[:, 0], value[:, 0], gapless)
        if any(each.padding for each in documents):
            output = output.masked_fill(is_padding, 0)
        return output[:, None]

    def _call(
        self, query: Tensor, key: Tensor, value: Tensor, packing: PackedSeqParams | None = None
    ) -> Tensor:
        kind = AttnMaskType.no_mask
        if self.window_size[1] == 0:
            kind = AttnMaskType["causal" if len(query) == len(key) else "causal_bottom_right"]
        query, key, value = map(_standalone, (query, key, value))
        # With FP8 on, TE would add a slot to the buffer that all ranks reduce. A rank whose mask
        # went to `by_torch` would lack that slot.
        with fp8_autocast(enabled=False):
            return super().forward(query, key, value, None, kind, packed_seq_params=packing)

    @contextmanager
    def _for_these_heads(self, window: Window, groups: int, sinks: Tensor | None) -> Iterator[None]:
        """Sets the window, the KV groups and the sinks on the module, where TE reads them."""
        self.window_size, self.num_gqa_groups_per_partition = window, groups
        attributes = self.__dict__
        fixed = {name: attributes[name] for name in attributes.keys() & {"softmax_offset"}}
        attributes["softmax_offset"] = sinks
        try:
            yield
        finally:
            del attributes["softmax_offset"]
            attributes.update(fixed)


def _copies(group_sizes: list[int]) -> list[int]:
    """Returns how often to repeat each KV head: TE needs equally many query heads for each."""
    return [size // gcd(*group_sizes) for size in group_sizes]


def _is_whole(document: Document) -> bool:
    return document.queries == len(document.keys)


def _keys_of(documents: tuple[Document, ...], keys: int) -> range:
    """Returns the range of the documents' keys, including padding but ending at `keys`."""
    return range(
        documents[0].keys.start, min(documents[-1].keys.stop + documents[-1].padding, keys)
    )


def _standalone(x: Tensor) -> Tensor:
    """Resets a slice's strides and storage offset, from which TE guesses the QKV layout."""
    flat = x.reshape(-1)
    return (flat.clone() if flat.storage_offset() else flat).view(x.shape)


def _te_takes(mask: Mask, documents: tuple[Document, ...]) -> bool:
    if mask.allowed is not None or mask.documents is not None:
        return False
    if mask.reach[1] == 0:
        return True
    if len(documents) > 1 and any(each.padding for each in documents):
        return False
    return mask.reach == EVERYTHING or (min(mask.reach) >= 0 and all(map(_is_whole, documents)))


def _without_gaps(
    documents: tuple[Document, ...], device: torch.device
) -> tuple[PackedSeqParams, Tensor]:
    """Packs the documents with their padding. Also returns `[tokens, 1]`, True for padding."""
    lengths = [each.rows for each in documents if each.rows]
    ends = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)
    packing = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=ends,
        cu_seqlens_kv=ends,
        max_seqlen_q=max(lengths),
        max_seqlen_kv=max(lengths),
    )
    is_padding = torch.cat([torch.arange(each.rows) >= each.queries for each in documents])
    return packing, is_padding[:, None].to(device, non_blocking=True)


@cache
def _warn_of_torchs_attention() -> None:
    environment.warn_once_per_job(
        "mindspeed-tp gives torch's attention the calls whose mask hides more than the future or "
        "a window does, because Transformer Engine's fused kernels would ignore that."
    )
