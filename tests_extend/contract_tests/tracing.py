"""Runs one rank of a Megatron job on fake tensors and a fake process group, and records it."""

from collections import Counter, defaultdict
from contextlib import contextmanager
from itertools import accumulate
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # Older torch has their fake forms only here.
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
    param_and_grad_buffer,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests_extend.harness.models import make_config, make_model

# HCCL rejects the others in reductions.
REDUCIBLE = {torch.int8, torch.int16, torch.int32, torch.int64}
REDUCIBLE |= {torch.float16, torch.bfloat16, torch.float32}


# In some versions of torch_npu. Each returns a tensor like its first argument.
WITHOUT_FAKE_FORM = ("npu_format_cast", "npu_grouped_matmul_add_")


class Trace(TorchDispatchMode):
    """Fake tensors raise by themselves on mixed devices, wrong shapes and reading a value."""

    def __init__(self, device):
        super().__init__()
        self.device, self.operators, self.collectives, self.syncs = device, Counter(), [], 0
        #: By operator: the arguments of each call, under the names that its schema has.
        self.calls = defaultdict(list)
        #: The values of those tensors on the device that the host will read, by their `id`.
        self.values = {}
        self._pinned = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function._opname, kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        on_device = any(tensor.device.type == self.device for tensor in tensors)
        if function.namespace == "c10d":
            self._note_collective(name, args, tensors)
        elif name == "is_pinned":
            return self._is_pinned(args[0])
        elif name == "_pin_memory":  # The driver's stub has none to give.
            self._pinned.append(args[0])
            return args[0]
        elif tensors and not any(isinstance(tensor, FakeTensor) for tensor in tensors):
            if kwargs.get("device") is None:  # Values that have reached the host stay real.
                with unset_fake_temporarily():
                    return function(*args, **kwargs)
        elif name == "_local_scalar_dense":
            self.syncs += on_device
            return True
        elif on_device:
            self.operators[name] += 1
            schema = function._schema.arguments
            given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
            self.calls[name].append({each.name: each.default_value for each in schema} | given)
            if str(kwargs.get("device")) == "cpu":
                self.syncs += 1
                if id(args[0]) in self.values:
                    return self.values[id(args[0])]
        self.syncs += self._waits_to_send(name, args, kwargs)
        if name in WITHOUT_FAKE_FORM:
            return args[0]
        if name == "_to_copy" and not on_device:  # Older torch would really copy known values.
            args = (torch.empty(args[0].shape, dtype=args[0].dtype, device="cpu"),)
        return function(*args, **kwargs)

    def _is_pinned(self, tensor):
        return any(tensor is each for each in self._pinned)

    def _waits_to_send(self, name, args, kwargs):
        """Whether it is a blocking copy to the device. On Ascend any from unpinned memory is."""
        if name == "_to_copy":
            source, target, is_async = args[0], kwargs.get("device"), kwargs.get("non_blocking")
        elif name == "copy_":
            source, target, is_async = args[1], args[0].device, any(args[2:])
        else:
            return False
        if not (
            torch.is_tensor(source) and source.is_cpu and target and target.type == self.device
        ):
            return False
        return not is_async or (self.device == "npu" and not self._is_pinned(source))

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
        group = next(each for each in args if isinstance(each, torch.ScriptObject))
        if dist.ProcessGroup.unbox(group).size() > 1:
            self.collectives.append((name, sizes))


@contextmanager
def fake_rank(rank, ranks, cp=1):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks * cp)
    parallel_state.initialize_model_parallel(
        ranks, context_parallel_size=cp, create_gloo_process_groups=False
    )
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


@contextmanager
def _fake_model(case, device, rank, ranks, sequence, cp=1, **ddp_options):
    """Under Megatron's DDP."""
    with fake_rank(rank, ranks, cp):
        if _has_generator(device):
            tensor_parallel.model_parallel_cuda_manual_seed(1, force_reset_rng=True)
        else:
            tensor_parallel.random.initialize_rng_tracker(
                inference_rng_tracker=True, force_reset=True
            )
        options = {"use_cpu_initialization": False, "perform_initialization": False}
        config = make_config(case, ranks, sequence, context_parallel_size=cp, **options)
        with fake_tensors():
            # A fake parameter cannot move, so what Megatron makes on the host starts on the device.
            with torch.device(f"{device}:0"), _default_type(config.params_dtype):
                model = make_model(case, config, move=False)
            ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **ddp_options)
            yield DistributedDataParallel(config, ddp, model)


def _has_generator(device):
    """One that Megatron can fork among fake tensors."""
    return device == "npu" and torch.__version__ >= "2.8"


def trace_step(case, device, rank, ranks, sequence, cp=1, documents=None, mask=None, **ddp_options):
    """Forward and backward for each of the case's lengths, and then the optimizer."""
    trace, inputs = Trace(device), {"attention_mask": mask}
    bounds = torch.tensor([0, *accumulate(documents or ())], dtype=torch.int32)
    with _fake_model(case, device, rank, ranks, sequence, cp, **ddp_options) as model:
        settings = OptimizerConfig(lr=0.1, bf16=model.config.bf16, **ddp_options)
        with mock.patch.object(dist, "all_gather_object", as_if_all_ranks_agree):
            optimizer = get_megatron_optimizer(settings, [model], use_gloo_process_groups=False)
        if documents:
            ends = torch.empty(len(bounds), dtype=torch.int32, device=f"{device}:0")
            trace.values[id(ends)], longest = bounds, max(documents)
            inputs["packed_seq_params"] = PackedSeqParams(
                "thd", ends, ends, max_seqlen_q=longest, max_seqlen_kv=longest
            )
        with trace:
            for length in case.lengths:
                ids = torch.zeros(case.batch, length // cp, dtype=torch.long, device=f"{device}:0")
                losses = model(ids, ids, labels=ids, **inputs)
                assert losses.shape == ids.shape
                losses.sum().backward()
            assert all(parameter.grad is None for parameter in model.parameters())
            # Coalesced collectives have no fake form, so they go one by one.
            with mock.patch.object(param_and_grad_buffer, "_coalescing_manager"):
                finalize_model_grads([model])
                assert optimizer.step()[0]
    return trace


def as_if_all_ranks_agree(gathered, own, group=None):
    """The fake group carries no values."""
    gathered[:] = [own] * len(gathered)


def trace_experts(case, device, counts):
    """One layer's experts alone, since the router's choice needs values."""
    on_host = torch.tensor(counts)
    with _fake_model(case, device, 0, 2, True) as model:
        experts, like = model.module.decoder.layers[0].mlp.experts, next(model.parameters())
        tokens = like.new_ones(sum(counts), case.hidden).requires_grad_()
        with Trace(device) as trace:
            output, _ = experts(tokens, on_host, like.new_ones(len(tokens)))
            output.sum().backward()
        assert output.shape == tokens.grad.shape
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
