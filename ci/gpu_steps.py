"""The steps of ci/gpu_report that need torch alone: `python -m ci.gpu_steps NAME`."""

import os
import sys
import tempfile
import time
from datetime import timedelta
from statistics import mean

import torch
import torch.distributed as dist
import torch.nn.functional as F

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.kernels import available
from mindspeed_tp.cli.doctor import attention, kernels
from mindspeed_tp.cli.doctor.findings import Finding
from mindspeed_tp.collectives.strategies import STRATEGIES
from mindspeed_tp.collectives.transfers import all_to_all
from mindspeed_tp.layout import Split
from mindspeed_tp.layout.queries import Document
from mindspeed_tp.local_ranks import shared_gpu

DEVICE = current_backend().device
ON_GPU = DEVICE == "cuda"


def check_kernels():
    """Every kernel path against plain torch. One that raises does not stop the others."""
    where = torch.cuda.get_device_name() if ON_GPU else "the CPU"
    print(f"torch {torch.__version__} on {where}; fused kernels: {available.chosen(DEVICE)}")
    faults = 0
    for name in kernels.names():
        try:
            finding = kernels.finding(name, kernels.errors_of(name))
        except Exception as error:
            finding = Finding(name, f"{type(error).__name__}: {error}", "FAIL")
        print(finding)
        faults += finding.status == "FAIL"
    return faults


def _seconds(attend, length):
    """Forward and backward for one rank of Qwen2.5-7B at TP 8, on one document."""
    options = {"dtype": torch.bfloat16 if ON_GPU else torch.float32, "device": DEVICE}
    inputs = [torch.randn(length, 1, heads, 128, **options).requires_grad_() for heads in (4, 1, 1)]
    inputs[0].sum().item()  # This waits for the device.
    begun = time.perf_counter()
    torch.autograd.grad(attend(*inputs).sum(), inputs)[0].sum().item()
    return time.perf_counter() - begun


def _ours(*inputs):
    whole = range(len(inputs[0]))
    case = attention.Case((Document(whole, (whole,)),), packed=True, groups=(4,))
    return attention.on_kernels(case, *inputs)


def _torchs(*inputs):
    by_head = (each.permute(1, 2, 0, 3) for each in inputs)
    return F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)


def time_new_lengths():
    """A kernel that builds a graph for each length is far slower the first time."""
    first = 3001 if ON_GPU else 31
    print("| Attention | Lengths | New, ms each | Seen before |\n| --- | --- | --- | --- |")
    for name, attend in {"Our packed path": _ours, "torch's own choice": _torchs}.items():
        _seconds(attend, first - 1)
        new = {}
        while len(new) < 50 and sum(new.values()) < 25:  # A graph may take a second.
            length = first + 3 * len(new)
            new[length] = _seconds(attend, length)
        times = mean(new.values()), mean(_seconds(attend, length) for length in new)
        print(f"| {name} | {len(new)} | {1000 * times[0]:.2f} | {1000 * times[1]:.2f} |")
        first += 1
    return 0


def _on_rank(rank, store):
    os.environ[environment.SHARED_GPU] = "nccl"
    backend = shared_gpu.prepare(rank) if ON_GPU else "gloo"
    dist.init_process_group(backend, store, timedelta(seconds=30), world_size=2, rank=rank)
    group, split, padded = dist.group.WORLD, Split((3, 2)), STRATEGIES["padded"]
    whole = torch.arange(5.0, device=DEVICE)
    own = whole.split(split.sizes)[rank]
    assert torch.equal(padded.gather(own, split, group).wait(), whole)
    assert torch.equal(padded.reduce_scatter(whole, split, group).wait(), 2 * own)
    # As in the K/V exchange, each rank has one empty buffer.
    arrived = all_to_all(whole[: 5 * rank], [5 * rank, 0], [0, 5 - 5 * rank], group).wait()
    assert torch.equal(arrived, whole[: 5 - 5 * rank])
    dist.destroy_process_group()
    print(f"Rank {rank}: gather, reduce-scatter and all-to-all are exact over {backend}.")


def probe_nccl():
    """Two ranks on one device."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_rank, (f"file://{folder}/store",), nprocs=2)
    return 0


if __name__ == "__main__":
    steps = {"kernels": check_kernels, "lengths": time_new_lengths, "nccl": probe_nccl}
    sys.exit(bool(steps[sys.argv[1]]()))
