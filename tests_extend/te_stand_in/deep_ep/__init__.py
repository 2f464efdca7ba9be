"""A stand-in for DeepEP's `Buffer`, over all-to-all, with the checks of its host code.

Unlike DeepEP, it also combines float32, in which the tests can compare exactly.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from .utils import EventOverlap

_GROUP_SIZES = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)


class Buffer:
    #: How many dispatches this process has made.
    dispatches = 0

    def __init__(self, group, num_nvl_bytes, num_rdma_bytes):
        self.group, self.num_nvl_bytes, self.num_rdma_bytes = group, num_nvl_bytes, num_rdma_bytes

    @staticmethod
    def set_num_sms(count):
        assert count % 2 == 0

    @staticmethod
    def get_dispatch_config(num_ranks):
        assert num_ranks in _GROUP_SIZES, f"Unsupported number of EP ranks: {num_ranks}"
        return SimpleNamespace(get_nvl_buffer_size_hint=max, get_rdma_buffer_size_hint=min)

    get_combine_config = get_dispatch_config

    def get_dispatch_layout(self, topk_idx, num_experts, **streams):
        assert topk_idx.dim() == 2 and topk_idx.is_contiguous() and topk_idx.dtype == torch.int64
        ranks = self.group.size()
        assert num_experts % ranks == 0
        is_chosen = (topk_idx[..., None] == torch.arange(num_experts)).any(1)
        is_in_rank = is_chosen.unflatten(1, (ranks, -1)).any(2)
        return is_in_rank.sum(0).int(), None, is_chosen.sum(0).int(), is_in_rank, EventOverlap()

    def dispatch(self, x, handle=None, topk_idx=None, topk_weights=None, **layout):
        _check_tokens(x)
        Buffer.dispatches += 1
        if handle:
            return self._send(x, handle), None, None, None, None, EventOverlap()
        assert len(x) == len(topk_idx) == len(layout["is_token_in_rank"])
        assert topk_weights.shape == topk_idx.shape and topk_weights.dtype == torch.float32
        sent, equal = layout["num_tokens_per_rank"], [1] * self.group.size()
        origins = layout["is_token_in_rank"].T.nonzero()[:, 1]
        handle = origins, len(x), sent.tolist(), self._exchange(sent, equal, equal).tolist()
        experts = len(layout["num_tokens_per_expert"]) // self.group.size()
        local = self._send(topk_idx, handle) - experts * self.group.rank()
        is_own = (local >= 0) & (local < experts)
        counts = local[is_own].bincount(minlength=experts).tolist()
        weights = self._send(topk_weights, handle) * is_own
        arrived = self._send(x, handle)
        return arrived, local.where(is_own, -1), weights, counts, handle, EventOverlap()

    def combine(self, x, handle, topk_weights=None, **streams):
        _check_tokens(x)
        origins, tokens, sent, received = handle

        def summed(values):
            assert len(values) == sum(received)
            returned = self._exchange(values, received, sent)
            return values.new_zeros(tokens, values.size(1)).index_add(0, origins, returned)

        return summed(x), None if topk_weights is None else summed(topk_weights), EventOverlap()

    def _send(self, values, handle):
        origins, _, sent, received = handle
        return self._exchange(values[origins], sent, received)

    def _exchange(self, values, sent, received):
        arrived = values.new_empty(sum(received), *values.shape[1:])
        dist.all_to_all_single(arrived, values.contiguous(), received, sent, group=self.group)
        return arrived


def _check_tokens(x):
    assert x.dim() == 2 and x.is_contiguous() and x.size(1) * x.element_size() % 16 == 0
