"""Transformer Engine's (TE) core attention, for any range of query heads."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor
from transformer_engine.pytorch import fp8_autocast
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

from mindspeed_tp import environment
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.attention import (
    RECORDING_LOGITS,
    UnalignedDotProductAttention,
    repeat_groups,
    standalone,
)
from mindspeed_tp.layers.mask_rules import MaskRules
from mindspeed_tp.layers.sharded import config_with, nominal_sizes
from mindspeed_tp.layers.te import calls
from mindspeed_tp.layers.te.calls import TECall
from mindspeed_tp.layout import ModelLayout, fp8
from mindspeed_tp.layout.load_balancing import Task
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp.ops.attention.masks import Mask, Window
from mindspeed_tp.ops.padding import with_rows
from mindspeed_tp.ops.pass_cache import cached_for


class UnalignedTEDotProductAttention(TEDotProductAttention):
    """Runs TE's attention kernels on this rank's query heads, however many.

    TE's fused kernels would ignore a mask tensor, so calls that need one go to `by_torch`. So do
    those that cuDNN rejects.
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
        copies = layout.attention.kv_copies(heads)
        nominal = config_with(
            config,
            **nominal_sizes(
                layout.ranks, num_attention_heads=len(heads), num_query_groups=sum(copies)
            ),
            **dict.fromkeys(RECORDING_LOGITS, False),
            window_size=None,
            # TE requires this to match its environment variable. It does not change the result.
            apply_query_key_layer_scaling=bool(int(os.getenv("NVTE_APPLY_QK_LAYER_SCALING", "0"))),
        )
        super().__init__(nominal, pg_collection=pg_collection, **options)
        self.config, self._heads, self._copies = config, heads, copies
        # As self-attention, TE's unfused code would take the keys' lengths to be the queries'.
        self.unfused_attention.attention_type = "cross"
        self.by_torch = UnalignedDotProductAttention(
            config, layout, rules, reasons, pg_collection=pg_collection, **options
        )
        self.layout, self.softmax_offset = layout.attention, self.by_torch.softmax_offset
        del self.by_torch.softmax_offset
        parameters.register(self, parameters.specs_of(self.by_torch))

    @property
    def current_max_attn_logits(self) -> Tensor | None:
        """`by_torch` records these for all calls, whichever rank or kernel computes them."""
        return self.by_torch.current_max_attn_logits

    @current_max_attn_logits.setter
    def current_max_attn_logits(self, logits: Tensor | None) -> None:
        self.by_torch.current_max_attn_logits = logits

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
        if self._wants_fp8() and not self.fp8_initialized:
            # TE would add the module's slot to the buffer that all ranks reduce only when it is
            # called in FP8, which some ranks may never do.
            self.init_fp8_metadata(num_gemms=3)
            FP8GlobalStateManager.add_fp8_tensors_to_global_buffer(self.fp8_meta)
        inputs = query, key, value, attention_mask, attn_mask_type, attention_bias
        return self.by_torch.forward(*inputs, packed_seq_params, kernels=self._on_te)

    def _wants_fp8(self) -> bool:
        return fp8.is_in_attention(self.config) and FP8GlobalStateManager.is_fp8_enabled()

    def _on_te(
        self,
        mask: Mask,
        task: Task,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        call = self._call_for(mask, task, query, sinks is not None)
        in_fp8 = self._wants_fp8()
        if in_fp8 and not (call and call.suits_fp8 and sinks is None):
            in_fp8 = False
            _warn_of_higher_precision()
        if call is None:
            return self.by_torch.on_torch(mask, task, query, key, value, sinks)
        if call.keys != range(key.size(0)):
            key, value = (
                with_rows(each, call.keys.stop)[call.keys.start :] for each in (key, value)
            )
        copies = self._copies if task.heads == self._heads else self.layout.kv_copies(task.heads)
        if max(copies) > 1:
            key, value = repeat_groups(key, copies), repeat_groups(value, copies)
        if call.packing is not None:
            query, key, value = query.squeeze(1), key.squeeze(1), value.squeeze(1)
        output = self._run_te(call, [query, key, value], sinks, in_fp8)
        if call.is_padding is not None:
            output = output.masked_fill(call.is_padding, 0)
        return output if call.packing is None else output.unsqueeze(1)

    def _call_for(self, mask: Mask, task: Task, query: Tensor, has_sinks: bool) -> TECall | None:
        if mask.allowed is not None or mask.documents is not None:
            _warn_of_torchs_attention()
            return None
        has_dropout = self.training and self.attention_dropout > 0
        if mask.packed:
            if query.element_size() == 2 and not calls.fuses_packs(has_sinks):
                return None
            how = task.documents, mask.reach, has_dropout, query.device
            return cached_for((), how, lambda: calls.for_pack(*how))
        return calls.for_sequence(
            len(task.rows), len(task.keys), mask.reach, has_dropout, has_sinks
        )

    def _run_te(
        self, call: TECall, qkv: list[Tensor], sinks: Tensor | None, in_fp8: bool
    ) -> Tensor:
        """Sets the window, the KV groups and the sinks on the module, where TE reads them."""
        if FP8GlobalStateManager.is_fp8_enabled() and not in_fp8:
            with fp8_autocast(enabled=False):  # It would add a slot, on only some ranks.
                return self._run_te(call, qkv, sinks, in_fp8)
        attributes, groups = self.__dict__, qkv[1].size(-2)
        fixed = {
            name: attributes[name] for name in attributes.keys() & {"softmax_offset", "config"}
        }
        if self.by_torch.records_logits:
            attributes["config"] = config_with(
                self.config, **dict.fromkeys(RECORDING_LOGITS, False)
            )
        attributes.update(
            window_size=call.window, num_gqa_groups_per_partition=groups, softmax_offset=sinks
        )
        attributes["fp8"] = in_fp8  # In a recomputation, TE would go by its last call.
        try:
            inputs = *map(standalone, qkv), None, call.mask_type
            return super().forward(*inputs, packed_seq_params=call.packing)
        finally:
            del attributes["softmax_offset"]
            attributes.update(fixed)


@cache
def _warn_of_torchs_attention() -> None:
    environment.warn_once_per_job(
        "mindspeed-tp gives torch's attention the calls whose mask hides more than the future or "
        "a window does, because Transformer Engine's fused kernels would ignore that."
    )


@cache
def _warn_of_higher_precision() -> None:
    environment.warn_once_per_job(
        "mindspeed-tp keeps attention in the model's dtype where cuDNN has no FP8 kernel for it: "
        "with packing, a window, sinks, a mask or context parallelism."
    )
