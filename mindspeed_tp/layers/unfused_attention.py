"""Stock's local attention, which stores the probabilities, with masks from `mask_rules`."""

from __future__ import annotations

from typing import Any

from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from mindspeed_tp.layers.mask_rules import TERules, is_causal
from mindspeed_tp.ops.attention.masks import Grid, Mask, Packing, Window


class UnfusedAttention(DotProductAttention):
    """Stock's attention, changed so that its softmax applies only the mask that it is given."""

    #: This rank's heads, and the number of heads in the whole model.
    heads: range
    all_heads: int
    heads_are_even = True

    def __init__(self, config: TransformerConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        groups = kwargs.get("pg_collection")  # Megatron 0.15 does not keep them.
        self.tp_group = groups.tp if groups else parallel_state.get_tensor_model_parallel_group()
        softmax = self.scale_mask_softmax
        self.window: Window | None = softmax.window_size and tuple(softmax.window_size)
        softmax.window_size = None
        softmax.scaled_masked_softmax_fusion = False  # Apex's causal kernel ignores a given mask.
        self._built_as = self.attn_mask_type
        count, rank = self.num_attention_heads_per_partition, self.tp_group.rank()
        self.heads = range(rank * count, (rank + 1) * count)
        self.all_heads = config.num_attention_heads

    def own_mask_type(self) -> AttnMaskType:
        """Returns the mask type. A user may have changed it on this module or on its softmax."""
        of_softmax = getattr(self.scale_mask_softmax, "attn_mask_type", self._built_as)
        return self.attn_mask_type if of_softmax is self._built_as else of_softmax

    def attend_unfused(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Mask, grid: Grid
    ) -> Tensor:
        """Maps `[sequence, batch, heads, size]` inputs to `[sequence, batch, heads x size]`."""
        mask = self.of_heads(mask, self.heads)
        stocks_type = getattr(self.scale_mask_softmax, "attn_mask_type", self._built_as)
        alike = stocks_type is AttnMaskType.causal if mask.causal else not is_causal(stocks_type)
        hidden = None  # A user's patch then finds None where the caller gave None.
        if not (mask.implied and alike and not mask.window and len(query) == len(key)):
            hidden = mask.hidden(grid, query.device)
        # Latent attention pads the values of a packed sequence to the keys' size.
        self.hidden_size_per_partition = query.size(2) * value.size(3)
        output = super().forward(query, key, value, hidden, attn_mask_type=stocks_type)
        return mask.without_blind(output)

    def of_heads(self, mask: Mask, heads: range) -> Mask:
        """Returns the mask for `heads`. As in stock, equal shards may pass only their own."""
        count = 1 if mask.allowed is None else mask.allowed.size(1)
        if count == self.all_heads:
            return mask.of_heads(heads)
        if count == 1 or (self.heads_are_even and count == len(heads)):
            return mask
        raise ValueError(f"attention_mask has {count} heads; give it 1, or all {self.all_heads}.")


class LocalAttentionForTE(UnfusedAttention):
    """Stands in for TE's attention: stock's local attention, with TE's meaning of masks."""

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
        if attention_bias is not None or packed_seq_params is not None:  # Stock raises for these.
            return super().forward(
                query, key, value, attention_mask, attn_mask_type, attention_bias, packed_seq_params
            )
        rules, cached = TERules(self.window), len(key) - len(query)
        grid = Grid((range(cached, len(key)),), len(key))
        kind = rules.kind(self.own_mask_type(), attn_mask_type, cached > 0)
        mask = rules.read(attention_mask, kind, grid, query.size(1))
        return self.attend_unfused(query, key, value, mask, grid)
