"""Core attention for any range of query heads, on torch's fused kernels."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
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
from mindspeed_tp.backends import backend_of
from mindspeed_tp.collectives import forward_context
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.mask_rules import MaskRules, TERules, checked
from mindspeed_tp.layers.shard_spec import rows
from mindspeed_tp.layers.sharded import config_with, nominal_sizes
from mindspeed_tp.layers.unfused_attention import UnfusedAttention
from mindspeed_tp.layout import HeadLayout, ModelLayout, axes, cost, fp8, load_balancing, refusals
from mindspeed_tp.layout.load_balancing import Call, Cost, Task
from mindspeed_tp.layout.queries import Document, Queries, Spans, of_batch
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.ops import user_code
from mindspeed_tp.ops.attention import alibi, all_keys
from mindspeed_tp.ops.attention.document_mask import with_longer_last
from mindspeed_tp.ops.attention.documents import one_by_one
from mindspeed_tp.ops.attention.fused import FusedAttention, end_to_end, side_by_side
from mindspeed_tp.ops.attention.largest_logits import largest_logits
from mindspeed_tp.ops.attention.load_balanced import attend_together
from mindspeed_tp.ops.attention.masks import Grid, Mask, Packing, Window
from mindspeed_tp.ops.attention.soft_cap import capped
from mindspeed_tp.ops.gemm import autocast_dtype
from mindspeed_tp.ops.padding import with_rows
from mindspeed_tp.ops.parts import zeros_from
from mindspeed_tp.ops.pass_cache import cached_for

#: The options for which core attention records each head's largest logit.
RECORDING_LOGITS = ("qk_clip", "log_max_attention_logit")
#: Megatron's name for the attention sinks, of which each head has one.
SINKS = "softmax_offset"
#: `kernels(mask, task, query, key, value, *sinks)` returns `[rows, batch, heads x size]`.
Kernels = Callable[..., Tensor]


class UnalignedDotProductAttention(UnfusedAttention):
    """Computes `softmax(scale x Q K^T + mask) V` for this rank's query heads, however many.

    It replaces Megatron's `DotProductAttention`. `rules(window)` says how masks are interpreted,
    and `reasons` says in error messages why the model has the unaligned layers.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layout: ModelLayout,
        rules: Callable[[Window | None], MaskRules],
        reasons: Reasons,
        *,
        pg_collection: ProcessGroupCollection,
        k_channels: int | None = None,
        v_channels: int | None = None,
        soft_cap: float | None = None,
        **options: Any,
    ) -> None:
        heads = layout.attention.heads_by_rank[pg_collection.tp.rank()]
        # Tell stock's constructor that every rank has this many heads, each with its own K and V.
        nominal = config_with(
            config,
            **nominal_sizes(
                layout.ranks, num_attention_heads=len(heads), num_query_groups=len(heads)
            ),
            context_parallel_size=1,
            softmax_type="vanilla",
            attn_logit_softcapping=None,
            apply_query_key_layer_scaling=False,  # The softmax would undo this scaling.
        )
        super().__init__(nominal, pg_collection=pg_collection, **options)
        self.config, self.layout, self.rules = config, layout.attention, rules(self.window)
        self.reasons, self.soft_cap = reasons, soft_cap
        self.heads, self.all_heads = heads, layout.shape.heads
        self.heads_are_even = layout.attention.heads.even
        self.hidden_size_per_partition = len(heads) * (v_channels or self.layout.head_size)
        checked(self.attn_mask_type)
        cp_group = pg_collection.cp
        self.cp_group = cp_group if cp_group is not None and cp_group.size() > 1 else None
        self._alibi_slopes: Tensor | None = None
        self._projections = cost.projections(layout)
        self.load_balancing = environment.load_balancing()
        self.records_logits = records_logits(config)
        #: `[own heads]`. `qk_clip` reads and resets it, under this name of TE's.
        self.current_max_attn_logits: Tensor | None = None
        self.softmax_offset = self._make_sinks()
        by_head = replace(rows(self.layout.heads), group=self.tp_group, axis=axes.HEADS)
        parameters.register(self, {SINKS: by_head})

    def _make_sinks(self) -> Tensor | None:
        """Initializes the sinks of all heads, as one rank would, and returns this rank's."""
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
        return torch.nn.Parameter(logits[self.heads.start : self.heads.stop].clone())

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        if self.config.softmax_type != "learnable":
            return {}
        groups = {"tp_group": self.tp_group, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(
            state, prefix, {SINKS: 0}, sharded_offsets, **groups
        )

    def use_alibi(self) -> None:
        if self.softmax_offset is not None:
            raise ValueError("ALiBi and attention sinks do not go together. Turn one off.")
        # Not a buffer, which would be cast to half precision along with the model.
        slopes = alibi.slopes(self.all_heads)
        self._alibi_slopes = torch.tensor([slope / self.softmax_scale for slope in slopes])

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Packing | None = None,
        kernels: Kernels | None = None,
    ) -> Tensor:
        """Maps a `[sequence, batch, heads, size]` query to `[sequence, batch, heads x size]`.

        `key` and `value` are `[keys, batch, KV groups, size]`. Packed sequences have no batch.
        `kernels` are torch's unless given.
        """
        if attention_bias is not None:
            raise refusals.refusal("attention_bias", self.reasons)
        kernels, packing = kernels or self.on_torch, packed_seq_params
        queries, keys = query.size(0), key.size(0)
        kind = self.rules.kind(self.own_mask_type(), attn_mask_type, cached=keys > queries)
        if packing is None:
            key, value, spans = all_keys.of_samples(queries, key, value, self.cp_group)
            grid = Grid(spans, key.size(0), self.cp_group)
            mask = self.rules.read(attention_mask, kind, grid, query.size(1))
            documents: tuple[Document, ...] = (Document(range(grid.keys), spans),)
            return self._attend(kernels, mask, query, key, value, documents)
        if packing.qkv_format != "thd":
            raise refusals.refusal("packed_format", self.reasons)
        if query.dim() != 3:
            raise ValueError(f"A packed sequence needs a micro-batch of 1, not {query.size(1)}.")
        mask = self.rules.in_documents(attention_mask, kind)
        key, value, documents = all_keys.of_packed(
            packing, key[:, None], value[:, None], self.cp_group
        )
        return self._attend(kernels, mask, query[:, None], key, value, documents).squeeze(1)

    def _attend(
        self,
        kernels: Kernels,
        mask: Mask,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        documents: tuple[Document, ...],
    ) -> Tensor:
        is_hooked, tasks = self._has_user_hooks(), None
        if balancing_cost := self._balancing_cost(mask, query, is_hooked):
            # Some ranks may lack the spare rows, so the work is divided without them.
            unpadded = forward_context.current().unpadded
            spare = query.size(0) - unpadded.total if unpadded else 0
            true_mask, true_documents = _without_last_rows(spare, mask, documents)
            call = self._sizes_of(true_mask, query, value, true_documents)
            if (tasks := load_balancing.tasks_for(call, balancing_cost)) and spare:
                q, k, v = (each[:-spare] for each in (query, key, value))
                with forward_context.changed(unpadded=None):
                    output = self._attend(kernels, true_mask, q, k, v, true_documents)
                return with_rows(output, query.size(0))

        inputs, found = [query, key, value], _end_to_end(mask, documents)
        if mask.documents:
            inputs = list(map(end_to_end, inputs))
        if self.softmax_offset is not None:
            inputs.append(self.softmax_offset)
        if dtype := autocast_dtype(query):
            inputs = [each.to(dtype) for each in inputs]
        if self.records_logits:
            self._record_logits(mask, inputs[0], inputs[1], found)
        if not any(each.spans for each in found):
            return self._own_columns(_zero_output(*inputs))

        def compute(task: Task, *tensors: Tensor) -> Tensor:
            has_queries = any(each.spans for each in task.documents)
            return kernels(mask, task, *tensors) if has_queries else _zero_output(*tensors)

        if tasks:
            output = attend_together(call, tasks, self.tp_group, inputs, compute)
        elif is_hooked:
            return self._attend_hooked(mask, query, key, value, documents)
        else:
            queries, keys, rank = inputs[0].size(0), inputs[1].size(0), self.tp_group.rank()
            whole = Task(rank, rank, self.heads, range(queries), range(keys), found)
            output = self._own_columns(kernels(mask, whole, *inputs))
        if mask.documents:
            output = side_by_side(output, query.size(1))
        if not is_hooked:
            return output
        # Other ranks may have no hooks and rely on this one's tasks, so keep those in the graph.
        hooked = self._attend_hooked(mask, query, key, value, documents)
        return torch.where(hooked.new_ones((), dtype=torch.bool), hooked, output)

    def _record_logits(
        self, mask: Mask, query: Tensor, key: Tensor, documents: tuple[Document, ...]
    ) -> None:
        key = repeat_groups(key.detach(), self.layout.group_sizes(self.heads))
        products = largest_logits(self.of_heads(mask, self.heads), query, key, documents)
        found, earlier = products.float() * self.softmax_scale, self.current_max_attn_logits
        self.current_max_attn_logits = found if earlier is None else found.maximum(earlier)

    def _balancing_cost(self, mask: Mask, query: Tensor, is_hooked: bool) -> Cost | None:
        """Returns what load balancing costs this call, or None if it is off."""
        if not self.layout.may_balance:
            return None
        # If each rank of a head group computed the whole head, their dropout masks would differ.
        if self.layout.splits_heads and self.dropout > 0:
            if is_hooked:
                raise refusals.refusal("dropout_in_head_groups", self.reasons)
            return load_balancing.FREE
        if fp8.is_in_attention(self.config):  # cuDNN's FP8 kernels take no part of a sequence.
            return None
        found = load_balancing.cost_on(backend_of(query).device, self.load_balancing)
        config = self.config
        if found and (mask.packed or config.variable_seq_lengths):
            layers = max(config.num_layers // config.pipeline_model_parallel_size, 1)
            return found.with_new_lengths(mask.packed, layers)
        return found

    def _sizes_of(
        self, mask: Mask, query: Tensor, value: Tensor, documents: tuple[Document, ...]
    ) -> Call:
        queries = Queries(_end_to_end(mask, documents), mask.reach)
        batch, dtype = 1 if mask.documents else query.size(1), autocast_dtype(query) or query.dtype
        sizes = batch, query.size(-1), value.size(-1), dtype.itemsize
        return Call(self.layout, self._projections, queries, *sizes)

    def _own_columns(self, output: Tensor) -> Tensor:
        return own_columns(output, self.layout, self.tp_group.rank())

    def on_torch(
        self,
        mask: Mask,
        task: Task,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        sizes, slopes = self.layout.group_sizes(task.heads), self._slopes(task.heads, query)
        fused = FusedAttention(
            sizes, self.softmax_scale, self.dropout, sinks, slopes, self.soft_cap
        )
        mask = self.of_heads(mask, task.heads).of_rows(task.rows)
        with self._own_random_stream():
            return fused.attend(mask, query, key, value, task.documents)

    def _attend_hooked(
        self, mask: Mask, query: Tensor, key: Tensor, value: Tensor, documents: tuple[Document, ...]
    ) -> Tensor:
        """Computes this rank's heads with stock's unfused code, so that a user's hooks run."""

        def attend(query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> Tensor:
            return self.attend_unfused(query, key, value, mask, Grid(spans, len(key)))

        _warn_of_unfused_attention()
        if (slopes := self._slopes(self.heads, query)) is not None:
            query, key = alibi.with_position_bias(query, key, slopes, documents)
        sizes = self.layout.group_sizes(self.heads)
        key, value = repeat_groups(key, sizes), repeat_groups(value, sizes)
        with self._capping_stocks_logits():
            return self._own_columns(one_by_one(query, key, value, documents, attend))

    def _capping_stocks_logits(self) -> AbstractContextManager[object]:
        if (cap := self.soft_cap) is None:
            return nullcontext()
        if not isinstance(self.scale_mask_softmax, torch.nn.Module):
            raise refusals.refusal("soft_cap", self.reasons)
        return self.scale_mask_softmax.register_forward_pre_hook(
            lambda _, inputs: (capped(inputs[0], cap), *inputs[1:]), prepend=True
        )

    def _slopes(self, heads: range, query: Tensor) -> Tensor | None:
        if self._alibi_slopes is None:
            return None
        self._alibi_slopes = self._alibi_slopes.to(query.device)
        return self._alibi_slopes[heads.start : heads.stop]

    @property
    def dropout(self) -> float:
        return self.attention_dropout.p if self.attention_dropout.training else 0.0

    def _own_random_stream(self) -> AbstractContextManager:
        """Forks the RNG for dropout, unless the block has done so for sequence parallelism."""
        fork = self.dropout > 0 and not self.config.sequence_parallel
        return tensor_parallel.get_cuda_rng_tracker().fork() if fork else nullcontext()

    def _has_user_hooks(self) -> bool:
        """Whether a user has hooked or patched a part of attention that fused kernels skip."""
        if isinstance(self.rules, TERules):  # TE's attention has no such parts.
            return False
        softmax = self.scale_mask_softmax
        return (
            user_code.is_user_code(DotProductAttention.forward)
            or user_code.is_user_code(FusedScaleMaskSoftmax.forward_torch_softmax)
            or user_code.runs_user_code(softmax, FusedScaleMaskSoftmax)
            or user_code.is_user_code(softmax.mask_func)
            or bool(softmax.window_size or softmax.scale)
            or user_code.runs_user_code(self.attention_dropout, torch.nn.Dropout)
        )


def records_logits(config: TransformerConfig) -> bool:
    return any(getattr(config, name, False) for name in RECORDING_LOGITS)


def _end_to_end(mask: Mask, documents: tuple[Document, ...]) -> tuple[Document, ...]:
    """Returns the mask's own documents, with the samples laid end to end, if it has any."""
    if not (lengths := mask.documents):
        return documents
    return cached_for((), (lengths, documents), lambda: of_batch(lengths, documents[0].spans))


def _without_last_rows(
    spare: int, mask: Mask, documents: tuple[Document, ...]
) -> tuple[Mask, tuple[Document, ...]]:
    """Undoes a block's padding, which has lengthened each sample's last document by `spare`."""
    if not spare:
        return mask, documents
    if mask.documents:
        mask = replace(mask, documents=with_longer_last(mask.documents, -spare))
    keys = documents[-1].keys[:-spare]
    return mask, (*documents[:-1], Document(keys, (range(len(keys)),)))


def _zero_output(query: Tensor, key: Tensor, value: Tensor, *sinks: Tensor) -> Tensor:
    """Returns zeros for rows that are all padding, tied to the inputs so that backward runs."""
    tokens, batch, heads, _ = query.shape
    return zeros_from((tokens, batch, heads * value.size(-1)), query, key, value, *sinks)


def repeat_groups(groups: Tensor, copies: list[int]) -> Tensor:
    """Repeats group `i` of `[..., groups, size]` `copies[i]` times, with deterministic backward."""
    if max(copies) == 1:
        return groups
    pairs = zip(groups.split(1, dim=-2), copies, strict=True)
    return torch.cat([group for group, count in pairs for _ in range(count)], dim=-2)


def own_columns(output: Tensor, layout: HeadLayout, rank: int) -> Tensor:
    """Keeps the features of a head group's `[..., size]` that this rank's projection takes."""
    if not layout.splits_heads:
        return output
    own = layout.features(output.size(-1)).rows(rank)
    return output.narrow(-1, own.start % output.size(-1), len(own)).contiguous()


def standalone(x: Tensor) -> Tensor:
    """Resets a slice's strides and storage offset, from which TE guesses the QKV layout."""
    flat = x.reshape(-1)
    return (flat.clone() if flat.storage_offset() else flat).view(x.shape)


@cache
def _warn_of_unfused_attention() -> None:
    environment.warn_once_per_job(
        "mindspeed-tp forms attention's probabilities, because a hook or a patch may want to see "
        "them. As in stock's local attention, their memory grows with the sequence squared."
    )
