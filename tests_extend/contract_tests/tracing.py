"""Runs one rank of a Megatron job on fake tensors and a fake process group, and records it."""

from collections import Counter
from contextlib import contextmanager

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests_extend.harness.models import make_config, make_model

# HCCL rejects the others in reductions.
REDUCIBLE = {torch.int8, torch.int16, torch.int32, torch.int64}
REDUCIBLE |= {torch.float16, torch.bfloat16, torch.float32}


class Trace(TorchDispatchMode):
    """Fake tensors raise by themselves on mixed devices, wrong shapes and reading a value."""

    def __init__(self, device):
        super().__init__()
        self.device, self.operators, self.collectives, self.syncs = device, Counter(), [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function._opname, kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        on_device = any(tensor.device.type == self.device for tensor in tensors)
        if function.namespace == "c10d":
            self._note_collective(name, args, tensors)
        elif name == "_local_scalar_dense":
            self.syncs += on_device
            return True
        elif on_device:
            self.operators[name] += 1
            self.syncs += str(kwargs.get("device")) == "cpu"
        return function(*args, **kwargs)

    def _note_collective(self, name, args, tensors):
        for tensor in tensors:
            assert tensor.device.type == self.device, f"{name} got a tensor on {tensor.device}"
            assert tensor.is_contiguous(), f"{name} got a strided tensor"
            if self.device == "npu":
                assert tensor.numel(), f"{name} got an empty tensor"
                assert "reduce" not in name or tensor.dtype in REDUCIBLE, (name, tensor.dtype)
        if name == "alltoall_base_":
            (received, sent), (source, to) = args[:2], args[3:5]
            sizes = [
                [rows * tensor.shape[1:].numel() for rows in counts]
                for tensor, counts in ((sent, to), (received, source))
            ]
            assert list(map(sum, sizes)) == [sent.numel(), received.numel()]
        else:
            sizes = [tensor.numel() for tensor in tensors]
        self.collectives.append((name, sizes))


@contextmanager
def fake_rank(rank, ranks):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(ranks, create_gloo_process_groups=False)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield dist.group.WORLD
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


class _WithoutDevice(FakeTensorMode):
    avoid_device_init = True  # Else `torch.tensor` would first allocate on the stub's NPU.


def fake_tensors():
    return _WithoutDevice(allow_non_fake_inputs=True)


def trace_step(case, device, rank, ranks, sequence):
    """Forward and backward under Megatron's DDP."""
    with fake_rank(rank, ranks):
        if device == "cuda":  # There is no generator to fork, and no dropout in its cases.
            tensor_parallel.random.initialize_rng_tracker(
                inference_rng_tracker=True, force_reset=True
            )
        else:
            tensor_parallel.model_parallel_cuda_manual_seed(1)
        options = {"use_cpu_initialization": False, "perform_initialization": False}
        config = make_config(case, ranks, sequence, **options)
        with fake_tensors():
            # A fake parameter cannot move, so what Megatron makes on the host starts on the device.
            with torch.device(f"{device}:0"), _default_type(config.params_dtype):
                model = make_model(case, config, move=False)
            ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
            model = DistributedDataParallel(config, ddp, model)
            ids = torch.zeros(case.batch, case.lengths[0], dtype=torch.long, device=f"{device}:0")
            with Trace(device) as trace:
                losses = model(ids, ids, None, labels=ids)
                losses.sum().backward()
        assert losses.shape == ids.shape
        assert all(parameter.grad is None for parameter in model.parameters())
        return trace


@contextmanager
def _default_type(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def assert_ranks_agree(traces):
    """They make the same collectives in the same order, and expect what the others send."""
    for calls in zip(*(trace.collectives for trace in traces), strict=True):
        names, sizes = zip(*calls, strict=True)
        assert len(set(names)) == 1, names
        if names[0] == "alltoall_base_":
            sent, received = zip(*sizes, strict=True)
            assert list(map(list, zip(*sent, strict=True))) == list(received)
        else:
            assert all(each == sizes[0] for each in sizes), calls
