"""A stand-in for the driver's CUDA graphs: it records a capture's operations, and replays them.

As on a GPU, a replay runs no Python code of the model, and works on the captured memory. A capture
fails if it waits for the device or copies from the host, and a replay if its memory has been freed.
"""

import inspect
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock
from weakref import ref

import torch
import torch.distributed as dist
from megatron.core.transformer.moe import moe_utils
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten, _wait = torch.ops.aten, dist.Work.wait
_SYNCS = aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.lift_fresh
_PERMUTE = inspect.unwrap(moe_utils.permute).__code__


class _Memory:
    """Where a tensor lies. It does not keep that memory alive."""

    def __init__(self, tensor):
        self.storage, self.dtype = ref(tensor.untyped_storage()), tensor.dtype
        self.place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()

    def tensor(self):
        assert self.storage() is not None, (
            f"The graph reads {self.dtype} {self.place}, since freed."
        )
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.place)


def _refuse_sync(what):
    frame = inspect.currentframe()
    while frame := frame.f_back:
        # These two stand in for TE's kernels, which need none.
        if "transformer_engine_torch" in frame.f_code.co_filename or frame.f_code is _PERMUTE:
            return
    raise RuntimeError(f"{what} is not permitted when a stream is capturing.")


def _run(operation, args, kwargs):
    """Waits for a collective at once: gloo does a part of its work in `wait`."""
    result = operation(*args, **kwargs)
    for each in tree_leaves(result):
        if isinstance(each, torch.ScriptObject):
            _wait(dist.Work.unbox(each))
    return result


class Graph(TorchDispatchMode):
    capturing = False
    replays = 0

    def __init__(self, *args, **options):
        super().__init__()
        self.operations, self.pool = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket in _SYNCS:
            _refuse_sync(operation)
        if operation is aten.lift_fresh.default:  # a stand-in kernel's constant
            self.pool.append(args[0].untyped_storage())
        inputs = tree_map_only(torch.Tensor, _Memory, (args, kwargs or {}))
        given = {id(each.storage()) for each in tree_leaves(inputs) if type(each) is _Memory}
        result = _run(operation, args, kwargs or {})
        new = {
            index: _Memory(each)
            for index, each in enumerate(tree_leaves(result))
            if torch.is_tensor(each) and id(each.untyped_storage()) not in given
        }
        self.pool += [each.storage() for each in new.values()]
        if not operation.is_view and operation.namespace != "profiler":
            self.operations.append((operation, inputs, new))
        return result

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for operation, inputs, new in self.operations:
            args, kwargs = tree_map_only(_Memory, _Memory.tensor, inputs)
            for index, result in enumerate(tree_leaves(_run(operation, args, kwargs))):
                if index in new:
                    new[index].tensor().copy_(result)

    def reset(self):
        self.operations, self.pool = [], []


@contextmanager
def _capture(graph, *args, **options):
    tolist = torch.Tensor.tolist

    def checked_tolist(tensor):
        _refuse_sync("tolist")
        return tolist(tensor)

    with (
        mock.patch.object(torch.Tensor, "tolist", checked_tolist),
        mock.patch.object(dist.Work, "wait", lambda work: True),
        mock.patch.object(Graph, "capturing", True),
        graph,
    ):
        yield


@contextmanager
def stand_in():
    of_te = sys.modules["transformer_engine.pytorch.graph"]
    of_attention = sys.modules[
        sys.modules["transformer_engine.pytorch"].DotProductAttention.__module__
    ]
    with ExitStack() as stack:
        for owner, name, value in (
            (torch.cuda, "CUDAGraph", Graph),
            (torch.cuda, "graph", _capture),
            (torch.cuda, "is_initialized", lambda: Graph.capturing),
            (torch.cuda, "is_current_stream_capturing", lambda: Graph.capturing),
            (of_te, "graph_pool_handle", lambda: None),
            (of_attention, "graph_safe_rng_available", lambda: True),
            (of_te, "make_weak_ref", lambda tensors: tensors),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield
