"""Userbuffers: a buffer of all ranks' tokens, whose collective a GEMM call runs."""

import enum

import torch
import torch.distributed as dist

CommOverlapType = enum.IntEnum("CommOverlapType", "RS AG", start=0)


def device_supports_multicast():
    return True


def ubuf_built_with_mpi():
    return False


def get_stream_priority_range():
    return 0, 0


class CommOverlapHelper:
    def __init__(self, world, tp_group=None):
        self.group = tp_group or world


class CommOverlap:
    #: How many collectives have run inside a GEMM in this process.
    overlapped = 0

    def __init__(self, shape, dtype, helper, tp_size, *kind, **tuning):
        assert shape[0] % tp_size == 0 and helper.group.size() == tp_size
        self.group, self.whole = helper.group, torch.zeros(shape, dtype=dtype)
        self.own = self.whole.chunk(tp_size)[self.group.rank()]

    def is_fp8_ubuf(self):
        return self.whole.element_size() == 1

    def with_cublasmp(self):
        return False

    def get_buffer(self, local_chunk=False, shape=None):
        buffer = (self.own if local_chunk else self.whole).data
        return buffer.view(shape or buffer.shape)  # It must have the buffer's size.

    def copy_into_buffer(self, input, local_chunk=False):
        assert input.element_size() == self.whole.element_size()
        self.get_buffer(local_chunk, input.shape).copy_(input.detach())

    def gather(self):
        CommOverlap.overlapped += 1
        dist.all_gather(list(self.whole.chunk(self.group.size())), self.own.clone(), self.group)

    def reduce_scatter(self, whole, out):
        CommOverlap.overlapped += 1
        total = whole.detach().reshape(self.whole.shape).clone()
        dist.all_reduce(total, group=self.group)
        out = self.own if out is None else out
        out.data.copy_(total.chunk(self.group.size())[self.group.rank()].view(out.shape))


class CommOverlapP2P(CommOverlap):
    pass
