"""The token dispatcher for expert-parallel ranks that have different numbers of experts."""

from __future__ import annotations

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from torch import Tensor

from mindspeed_tp.backends.from_host import to_device
from mindspeed_tp.collectives import functions
from mindspeed_tp.layout import Split


class UnevenExpertsDispatcher(MoETokenDispatcher):
    """Sends a copy of each token to each of its experts, by all-to-all, and sums their outputs.

    Ranks that split an expert's width also all-gather their copies. All sizes come from one
    all-gather of the token counts, which is the layer's only host sync.
    """

    def __init__(
        self, experts: Split, config: TransformerConfig, pg_collection: ProcessGroupCollection
    ) -> None:
        super().__init__(config=config, pg_collection=pg_collection)
        self.experts = experts
        self.local_expert_indices = list(experts.rows(self.ep_group.rank()))
        self.num_local_experts = len(self.local_expert_indices)

    def dispatch_preprocess(
        self, tokens: Tensor, routing_map: Tensor, probs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns `[copies, hidden]` tokens and `[copies]` probabilities, sorted by expert.

        `tokens` is `[rows, batch, hidden]`. The other two are `[rows x batch, experts]`.
        """
        self.hidden_shape, is_routed = tokens.shape, routing_map.T.flatten()
        self._read_sizes(routing_map.sum(0))
        # Unlike `nonzero`, this needs no second sync.
        chosen = is_routed.float().argsort(descending=True, stable=True)[: sum(self._sent)]
        self._origins = chosen % len(routing_map)
        copies = tokens.flatten(0, -2).index_select(0, self._origins)
        return copies, probs.T.flatten().index_select(0, chosen)

    def _read_sizes(self, own_counts: Tensor) -> None:
        counts = own_counts.new_empty(self.ep_size * self.tp_size, len(own_counts))
        dist.all_gather(list(counts), own_counts, group=self.tp_ep_group)
        counts = counts.cpu().view(self.ep_size, self.tp_size, -1)
        from_here = counts[self.ep_group.rank(), self.tp_rank]
        self._sent = [int(each.sum()) for each in from_here.split(self.experts.sizes)]
        # In the order of arrival: [expert-TP rank, expert-parallel rank, local expert]
        self._arriving = counts[..., self.local_expert_indices].transpose(0, 1)
        self._received = self._arriving[self.tp_rank].sum(1).tolist()
        self._gathered = Split(tuple(self._arriving.sum((1, 2)).tolist()))

    def token_dispatch(self, copies: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        sizes = self._sent, self._received, self.ep_group
        return functions.exchange(copies, *sizes), functions.exchange(probs, *sizes)

    def dispatch_postprocess(self, copies: Tensor, probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the tokens sorted by local expert, each expert's count, and probabilities."""
        if self.tp_size > 1:
            copies, probs = (
                functions.gather(each, self._gathered, self.tp_group, sum_gradients=True)
                for each in (copies, probs)
            )
        counts = to_device(self._arriving.flatten(), copies.device)
        runs = torch.repeat_interleave(counts, output_size=len(copies))
        self._order = (runs % self.num_local_experts).float().argsort(stable=True)
        copies, probs = (each.index_select(0, self._order) for each in (copies, probs))
        return copies, self._arriving.sum((0, 1)), probs

    def combine_preprocess(self, outputs: Tensor) -> Tensor:
        outputs = torch.empty_like(outputs).index_copy(0, self._order, outputs)
        if self.tp_size == 1:
            return outputs
        return functions.reduce_scatter(outputs, self._gathered, self.tp_group)

    def token_combine(self, outputs: Tensor) -> Tensor:
        return functions.exchange(outputs, self._received, self._sent, self.ep_group)

    def combine_postprocess(self, outputs: Tensor) -> Tensor:
        sums = outputs.new_zeros(self.hidden_shape[:-1].numel(), outputs.size(1))
        return sums.index_add(0, self._origins, outputs).view(self.hidden_shape)
