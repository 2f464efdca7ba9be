"""Core attention for any run of query heads, on torch's fused kernels."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import groupby
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.module import MegatronModule
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp import support
from mindspeed_tp.backends.kernels import grouped_attention
from mindspeed_tp.layers import alibi
from mindspeed_tp.layers.masks import Mask, read_documents, read_mask, window_mask
from mindspeed_tp.layout import HeadLayout


class UnalignedDotProductAttention(MegatronModule):
    """Stands in for Megatron's `DotProductAttention`; its groups may differ in query heads."""

    def __init__(
        self,
        config: Any,
        layout: HeadLayout,
        tp_group: ProcessGroup,
        attn_mask_type: AttnMaskType,
        softmax_scale: float | None = None,
        window: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(config=config)
        self.layout, self.tp_group, self.attn_mask_type = layout, tp_group, attn_mask_type
        self.softmax_scale = layout.head_size**-0.5 if softmax_scale is None else softmax_scale
        self.attention_dropout = torch.nn.Dropout(config.attention_dropout)
        self.window = window
        self._alibi_slopes: Tensor | None = None
        self._heads = layout.heads.rows(tp_group.rank())
        # A kernel call takes groups of one size: at most a partial, a whole and a partial run.
        sizes = [share.heads for share in layout.shares[tp_group.rank()]]
        runs = [(size, len(list(run))) for size, run in groupby(sizes)]
        self._groups_per_call = [groups for _, groups in runs]
        self._heads_per_call = [size * groups for size, groups in runs]

    def use_alibi(self) -> None:
        # Not a buffer, which would be cast to half precision along with the model.
        own = alibi.slopes(self.layout.heads.total)[self._heads.start : self._heads.stop]
        self._alibi_slopes = torch.tensor([slope / self.softmax_scale for slope in own])

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """`[sequence, batch, heads, size]` inputs to `[sequence, batch, heads x size]`."""
        if attention_bias is not None:
            raise self._refusal("attention_bias")
        causal = self.attn_mask_type == AttnMaskType.causal
        if packed_seq_params is None:
            return self._attend(
                query, key, value, read_mask(attention_mask, causal, len(query), len(key))
            )
        if packed_seq_params.qkv_format != "thd":
            raise self._refusal("packed_format")
        if query.dim() != 3:
            raise ValueError(f"A packed sequence needs a micro-batch of 1, not {query.size(1)}.")
        return self._attend_by_document(query, key, value, packed_seq_params, Mask(causal))

    def _refusal(self, key: str) -> Exception:
        return support.refusal(key, f"heads split as {self.layout.heads.sizes}")

    def _attend_by_document(
        self, query: Tensor, key: Tensor, value: Tensor, packing: Any, mask: Mask
    ) -> Tensor:
        """`[tokens, heads, size]` to `[tokens, heads x size]`, with zeros for padding."""
        documents = read_documents(packing, len(query))
        sizes = [size for document in documents for size in document]
        pieces = zip(*(tensor[:, None].split(sizes) for tensor in (query, key, value)), strict=True)
        outputs = [
            self._attend(q, k, v, mask)
            if len(q) and index % 2 == 0
            else torch.zeros_like(q).flatten(2)
            for index, (q, k, v) in enumerate(pieces)
        ]
        return torch.cat(outputs)[:, 0]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        if self.window:
            mask = window_mask(self.window, query)
        if self._alibi_slopes is not None:
            self._alibi_slopes = slopes = self._alibi_slopes.to(query.device)
            query, key, value = alibi.with_position_bias(query, key, value, slopes)
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        if mask.blind is not None:
            query = query.masked_fill(self._own_heads(mask.blind), 0)
        dropout = self.attention_dropout.p if self.attention_dropout.training else 0.0
        # Under sequence parallelism the transformer block has already forked the generator.
        fork = dropout > 0 and not self.config.sequence_parallel
        with tensor_parallel.get_cuda_rng_tracker().fork() if fork else nullcontext():
            outputs = [
                grouped_attention(q, k, v, allowed, mask.causal, dropout, self.softmax_scale)
                for q, k, v, allowed in zip(
                    _cut(query, self._heads_per_call),
                    _cut(key, self._groups_per_call),
                    _cut(value, self._groups_per_call),
                    self._masks_per_call(mask.allowed),
                    strict=True,
                )
            ]
        if self._alibi_slopes is not None:
            outputs = [output[..., : self.layout.head_size] for output in outputs]
        outputs = [output.permute(2, 0, 1, 3).flatten(2) for output in outputs]
        return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]

    def _own_heads(self, mask: Tensor) -> Tensor:
        if mask.size(1) == 1 or (self.layout.heads.even and mask.size(1) == len(self._heads)):
            return mask
        if mask.size(1) == self.layout.heads.total:
            return mask[:, self._heads.start : self._heads.stop]
        raise ValueError(
            f"attention_mask has {mask.size(1)} heads; give it 1, or all {self.layout.heads.total}."
        )

    def _masks_per_call(self, allowed: Tensor | None) -> list[Tensor | None]:
        if allowed is None or allowed.size(1) == 1:
            return [allowed] * len(self._heads_per_call)
        return list(_cut(self._own_heads(allowed), self._heads_per_call))


def _cut(tensor: Tensor, heads: list[int]) -> tuple[Tensor, ...]:
    return tensor.split(heads, dim=1) if len(heads) > 1 else (tensor,)
