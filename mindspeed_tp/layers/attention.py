"""Core attention for any run of query heads, on torch's fused kernels."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from mindspeed_tp import environment
from mindspeed_tp.backends.kernels import packed_attention
from mindspeed_tp.backends.kernels.attention import grouped_attention
from mindspeed_tp.collectives import context_parallel
from mindspeed_tp.layers.mask_rules import MaskRules, TERules, checked
from mindspeed_tp.layers.shard_descriptions import describe_uneven
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layers.unfused_attention import UnfusedAttention
from mindspeed_tp.layout import HeadLayout, Partition, refusals
from mindspeed_tp.layout.reasons import Cause
from mindspeed_tp.ops import user_code
from mindspeed_tp.ops.attention import alibi, documents
from mindspeed_tp.ops.attention.documents import Document, Spans
from mindspeed_tp.ops.attention.masks import Grid, Mask, Packing, Window, read_documents
from mindspeed_tp.ops.attention.sinks import with_sinks
from mindspeed_tp.ops.attention.tiles import plain_blocks, rows_of, window_blocks


class UnalignedDotProductAttention(UnfusedAttention):
    """Megatron's `DotProductAttention`, for groups that may differ in query heads.

    `rules` makes the meaning of masks from the layer's window. `cause` is for refusals.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layout: HeadLayout,
        rules: Callable[[Window | None], MaskRules],
        cause: Cause,
        *,
        pg_collection: ProcessGroupCollection,
        k_channels: int | None = None,
        v_channels: int | None = None,
        **options: Any,
    ) -> None:
        heads = layout.heads.rows(pg_collection.tp.rank())
        # To stock's code, every rank has this one's heads, each with a K and V of its own.
        virtual = config_with(
            config,
            num_attention_heads=len(heads) * layout.heads.ranks,
            num_query_groups=len(heads) * layout.heads.ranks,
            context_parallel_size=1,
            softmax_type="vanilla",
            apply_query_key_layer_scaling=False,  # The softmax would only undo it.
        )
        super().__init__(virtual, pg_collection=pg_collection, **options)
        self.config, self.layout, self.rules = config, layout, rules(self.window)
        self.cause = cause
        self.heads, self.all_heads = heads, layout.heads.total
        self.hidden_size_per_partition = len(heads) * (v_channels or layout.head_size)
        checked(self.attn_mask_type)
        cp_group = pg_collection.cp
        self.cp_group = cp_group if cp_group is not None and cp_group.size() > 1 else None
        self._alibi_slopes: Tensor | None = None
        self._group_sizes = [share.heads for share in layout.shares[self.tp_group.rank()]]
        # A kernel call takes groups of one size: at most a partial, a whole and a partial run.
        runs = [(size, len(list(run))) for size, run in groupby(self._group_sizes)]
        self._groups_per_call = [groups for _, groups in runs]
        self._heads_per_call = [size * groups for size, groups in runs]
        self.partition = Partition.of(layout.heads)
        self.softmax_offset = self._make_sinks()

    def heads_are_even(self) -> bool:
        return self.layout.heads.even

    def _make_sinks(self) -> Tensor | None:
        """Drawn for all heads, as on one rank."""
        config, device = self.config, torch.cuda.current_device()
        if config.softmax_type == "vanilla":
            return None
        if config.softmax_type not in ("off-by-one", "learnable"):
            raise ValueError(f"softmax_type {config.softmax_type!r} is not known.")
        logits = torch.zeros(self.layout.heads.total, dtype=config.params_dtype, device=device)
        if config.softmax_type == "off-by-one":
            return logits[: len(self.heads)]
        if config.perform_initialization:
            config.init_method(logits)
        sinks = torch.nn.Parameter(logits[self.heads.start : self.heads.stop].clone())
        tensor_parallel.set_tensor_model_parallel_attributes(sinks, True, 0, 1)
        return sinks

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        if self.config.softmax_type != "learnable":
            return {}
        groups = {"tp_group": self.tp_group, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
        described = make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            **groups,
        )
        return self.with_true_sinks(described, prefix)

    def with_true_sinks(self, as_if_even: dict[str, Any], prefix: str) -> dict[str, Any]:
        key = f"{prefix}softmax_offset"
        if key not in as_if_even:
            return as_if_even
        return as_if_even | {
            key: describe_uneven(as_if_even[key], (self.heads,), self.all_heads, 0)
        }

    def use_alibi(self) -> None:
        if self.softmax_offset is not None:
            raise ValueError("ALiBi and attention sinks do not go together. Turn one off.")
        # Not a buffer, which would be cast to half precision along with the model.
        own = alibi.slopes(self.layout.heads.total)[self.heads.start : self.heads.stop]
        self._alibi_slopes = torch.tensor([slope / self.softmax_scale for slope in own])

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Packing | None = None,
    ) -> Tensor:
        """`[sequence, batch, heads, size]` inputs to `[sequence, batch, heads x size]`."""
        if attention_bias is not None:
            raise refusals.refusal("attention_bias", self.cause)
        kind = self.rules.kind(self.own_mask_type(), attn_mask_type, cached=len(key) > len(query))
        if packed_seq_params is None:
            spans: Spans = (range(len(key) - len(query), len(key)),)
            if self.cp_group:
                spans = context_parallel.own_positions(
                    len(query) * self.cp_group.size(), self.cp_group
                )
                whole = context_parallel.in_token_order(
                    context_parallel.gather_by_rank(key, value, self.cp_group)
                )
                key, value = whole.split([key.size(-1), value.size(-1)], dim=-1)
            grid = Grid(spans, len(key), self.cp_group)
            mask = self.rules.read(attention_mask, kind, grid, query.size(1))
            return self._attend(mask, query, key, value, spans)
        if packed_seq_params.qkv_format != "thd":
            raise refusals.refusal("packed_format", self.cause)
        if query.dim() != 3:
            raise ValueError(f"A packed sequence needs a micro-batch of 1, not {query.size(1)}.")
        mask = self.rules.in_documents(attention_mask, kind)
        return self._attend_packed(query, key, value, packed_seq_params, mask)

    def _attend_packed(
        self, query: Tensor, key: Tensor, value: Tensor, packing: Packing, mask: Mask
    ) -> Tensor:
        """`[tokens, heads, size]` to `[tokens, heads x size]`, with zeros for padding."""
        query, key, value = (tensor[:, None] for tensor in (query, key, value))
        group, widths = self.cp_group, [key.size(-1), value.size(-1)]
        ranks = group.size() if group else 1
        found, start = [], 0
        for tokens, padding in read_documents(packing, len(query) * ranks):
            slot = tokens + padding
            own = context_parallel.own_positions(slot, group) if group else (range(slot),)
            spans = documents.within(own, range(tokens))
            spare = slot // ranks - sum(map(len, spans))
            found.append(Document(range(start, start + tokens), spans, spare))
            start += slot
        if group:  # Each document is cut into chunks by itself.
            rows = [each.queries + each.padding for each in found]
            by_document = context_parallel.gather_by_rank(key, value, group).split(rows, dim=1)
            key, value = torch.cat(list(map(context_parallel.in_token_order, by_document))).split(
                widths, -1
            )
        output = None
        if self._alibi_slopes is None and not self._probabilities_are_watched():
            output = self._attend_together(query, key, value, mask, tuple(found))
        if output is None:
            output = documents.one_by_one(query, key, value, found, partial(self._attend, mask))
        return output[:, 0]

    def _attend(
        self, mask: Mask, query: Tensor, key: Tensor, value: Tensor, spans: Spans
    ) -> Tensor:
        """`spans` are the queries' positions among the keys."""
        if self._alibi_slopes is not None:
            self._alibi_slopes = slopes = self._alibi_slopes.to(query.device)
            query, key = alibi.with_position_bias(query, key, slopes)
        if self._probabilities_are_watched():
            _warn_of_unfused_attention()
            key, value = (repeat_groups(tensor, self._group_sizes) for tensor in (key, value))
            return self.attend_unfused(query, key, value, mask, Grid(spans, len(key)))
        batch = query.size(1)
        # For a window, or a causal mask that is not square, torch's attention needs a matrix.
        needs_matrix = mask.window or (mask.causal and 1 < len(query) < len(key))
        if mask.documents or (needs_matrix and self._can_pack(query, value, batch, len(key))):
            found = documents.of_batch(mask.documents or [[len(key)]] * batch, spans)
            q, k, v = (each.transpose(0, 1).flatten(0, 1)[:, None] for each in (query, key, value))
            output = self._attend_together(q, k, v, mask, found)
            if output is None:
                output = documents.one_by_one(q, k, v, found, partial(self._attend_in_blocks, mask))
            return output.view(batch, len(query), -1).transpose(0, 1).contiguous()
        return self._attend_in_blocks(mask, query, key, value, spans)

    def _can_pack(self, query: Tensor, value: Tensor, sequences: int, tokens: int) -> bool:
        fits = packed_attention.fits(query, value, self._dropout, sequences, tokens)
        return fits and self.softmax_offset is None

    def _attend_together(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, found: tuple[Document, ...]
    ) -> Tensor | None:
        """`[tokens, 1, heads, size]` to `[tokens, 1, heads x size]`, or None if no kernel fits."""
        runs = sum(len(each.spans) for each in found)
        if not self._can_pack(query, value, runs, sum(len(e.keys) * len(e.spans) for e in found)):
            return None
        if (rows := documents.packed_rows(found, mask.reach, query, key)) is None:
            return None
        queries, keys = rows
        options = queries.ends, keys.ends, mask.reach, self._dropout, self.softmax_scale
        with self._own_random_stream():
            outputs = [
                packed_attention.packed_attention(q, k, v, *options).flatten(1)
                for q, k, v in zip(
                    _cut(queries.of(query[:, 0]), self._heads_per_call),
                    _cut(keys.of(key[:, 0]), self._groups_per_call),
                    _cut(keys.of(value[:, 0]), self._groups_per_call),
                    strict=True,
                )
            ]
        output = torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
        return queries.put_back(output, len(query))[:, None]

    def _attend_in_blocks(
        self, mask: Mask, query: Tensor, key: Tensor, value: Tensor, spans: Spans
    ) -> Tensor:
        if mask.window:
            blocks = list(window_blocks(mask.window, spans, key))
        else:
            blocks = plain_blocks(mask, spans, len(key))
        counts, keys, masks = map(list, zip(*blocks, strict=True))
        pieces = _cut(query, counts, 0), rows_of(key, keys), rows_of(value, keys), masks
        outputs = list(map(self._attend_block, *pieces))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    @property
    def _dropout(self) -> float:
        return self.attention_dropout.p if self.attention_dropout.training else 0.0

    def _own_random_stream(self) -> AbstractContextManager:
        """Under sequence parallelism the transformer block has already forked the generator."""
        fork = self._dropout > 0 and not self.config.sequence_parallel
        return tensor_parallel.get_cuda_rng_tracker().fork() if fork else nullcontext()

    def _probabilities_are_watched(self) -> bool:
        """The fused kernels would skip a user's code on stock's attention or on its parts."""
        if isinstance(self.rules, TERules):  # TE's attention has none of them.
            return False
        softmax = self.scale_mask_softmax
        return (
            user_code.is_users(DotProductAttention.forward)
            or user_code.is_users(FusedScaleMaskSoftmax.forward_torch_softmax)
            or user_code.is_watched(softmax, FusedScaleMaskSoftmax)
            or user_code.is_users(softmax.mask_func)
            or bool(softmax.window_size or softmax.scale)
            or user_code.is_watched(self.attention_dropout, torch.nn.Dropout)
        )

    def _attend_block(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        if self.softmax_offset is None:
            return self._run_kernels(query, key, value, mask)
        widened = with_sinks(query, key, value, mask, self.softmax_offset, self.softmax_scale)
        return self._run_kernels(*widened)[-len(query) :]

    def _run_kernels(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        if mask.blind is not None and not mask.blind_give_zeros:
            query = query.masked_fill(self.own_heads(mask.blind), 0)
        with self._own_random_stream():
            outputs = [
                grouped_attention(q, k, v, allowed, mask.causal, self._dropout, self.softmax_scale)
                for q, k, v, allowed in zip(
                    _cut(query, self._heads_per_call),
                    _cut(key, self._groups_per_call),
                    _cut(value, self._groups_per_call),
                    self._masks_per_call(mask.allowed),
                    strict=True,
                )
            ]
        outputs = [output.permute(2, 0, 1, 3).flatten(2) for output in outputs]
        output = torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]
        return self.without_blind(output, mask)

    def _masks_per_call(self, allowed: Tensor | None) -> list[Tensor | None]:
        if allowed is None or allowed.size(1) == 1:
            return [allowed] * len(self._heads_per_call)
        return list(_cut(self.own_heads(allowed), self._heads_per_call))


def repeat_groups(groups: Tensor, copies: list[int]) -> Tensor:
    """Of `[..., groups, size]`. The backward pass of an index would not be repeatable."""
    if max(copies) == 1:
        return groups
    pairs = zip(groups.split(1, dim=-2), copies, strict=True)
    return torch.cat([group for group, count in pairs for _ in range(count)], dim=-2)


@cache
def _warn_of_unfused_attention() -> None:
    environment.warn_once_per_job(
        "mindspeed-tp forms attention's probabilities, because a hook or a patch may want to see "
        "them. As in stock's local attention, their memory grows with the sequence squared."
    )


def _cut(tensor: Tensor, sizes: list[int], dim: int = 1) -> tuple[Tensor, ...]:
    return tensor.split(sizes, dim) if len(sizes) > 1 else (tensor,)
