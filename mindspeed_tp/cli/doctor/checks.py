"""The checks of `mindspeed-tp doctor` that run on every rank. All ranks reach the same verdict."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_tp import environment
from mindspeed_tp.backends import kernels
from mindspeed_tp.cli.demo import command as demo
from mindspeed_tp.cli.demo import training
from mindspeed_tp.cli.demo.job import Job
from mindspeed_tp.cli.doctor.findings import Finding
from mindspeed_tp.collectives.strategies import ALL_STRATEGIES, STRATEGIES, Strategy, strategy_for
from mindspeed_tp.collectives.transfers import Pending, all_to_all
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import ModelShape, Split
from mindspeed_tp.ops.products import expert_product

_TIMED_SHAPE = (2049, 2048)
_KERNEL_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


def _worst(error: float) -> float:
    """Over all ranks, with infinity for NaN."""
    worst = torch.tensor([math.inf if math.isnan(error) else error], dtype=torch.float32).cuda()
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.item()


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def strategies() -> list[Finding]:
    group = _world()
    sample = torch.zeros(1).cuda()
    findings = [Finding("ranks", f"{group.size()} over {dist.get_backend()}")]
    used = strategy_for(group, sample)
    if dist.get_backend() == "gloo" and not sample.is_cpu:
        advice = f"NCCL is not checked. For that, use at most {torch.cuda.device_count()} ranks"
        findings.append(Finding("shared GPU", advice, "note"))
        used = STRATEGIES["broadcast"] if used is STRATEGIES["shared_memory"] else used
    # HCCL's own calls are in beta, so they are tried only when asked for.
    asked = environment.choice(environment.COLLECTIVES, ALL_STRATEGIES)
    for name in dict.fromkeys([*STRATEGIES, asked or "padded"]):
        strategy = ALL_STRATEGIES[name]
        if name == "shared_memory" and not sample.is_cpu:
            continue
        try:
            exact = not _worst(not _is_exact(strategy, group))
        except UnsupportedError as error:
            findings.append(Finding(name, str(error), "FAIL"))
            continue
        detail = _timings(strategy, group) if exact else "wrong results"
        in_use = " (in use)" if strategy is used else ""
        findings.append(Finding.of_check(name, detail + in_use, exact))
    return findings


def _is_exact(strategy: Strategy, group: dist.ProcessGroup) -> bool:
    ranks, rank, checks = group.size(), group.rank(), []
    for length in (3 * ranks, 3 * ranks - 1, 2 * ranks + 1, 1):
        split = Split.of_sequence(length, ranks)
        for dtype in (torch.float32, torch.bfloat16):
            # Small whole numbers, and two ranks' terms for each: even bfloat16 sums them exactly.
            cells = torch.arange(length * 6).view(length, 2, 3)
            whole = (cells % 61).to(dtype)
            term = whole * ((cells % ranks == rank).int() + ((cells + 1) % ranks == rank))
            own = whole.split(list(split.sizes))[rank]
            gathered = strategy.gather(own.cuda(), split, group).wait()
            summed = strategy.reduce_scatter(term.cuda(), split, group).wait()
            checks += [torch.equal(gathered.cpu(), whole), torch.equal(summed.cpu(), 2 * own)]
    return all(checks)


def _timings(strategy: Strategy, group: dist.ProcessGroup) -> str:
    split = Split.of_sequence(_TIMED_SHAPE[0], group.size())
    whole = torch.zeros(_TIMED_SHAPE).cuda()
    gather = _median_time(
        partial(strategy.gather, whole[: split.sizes[group.rank()]], split, group)
    )
    scatter = _median_time(partial(strategy.reduce_scatter, whole, split, group))
    return f"16 MiB: gather {gather:.2f} ms, reduce-scatter {scatter:.2f} ms"


def _median_time(start: Callable[[], Pending]) -> float:
    times = []
    for _ in range(7):
        _worst(0)  # lines the ranks up
        begun = time.perf_counter()
        start().wait()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - begun)
    return 1000 * _worst(statistics.median(times[2:]))


def other_collectives() -> list[Finding]:
    group = _world()
    ranks, rank = group.size(), group.rank()
    # As K/V travels: to the rank before, so that the first and the last have an empty buffer.
    to, source = ([int(peer == rank + step) for peer in range(ranks)] for step in (-1, 1))
    arrived = all_to_all(torch.full((sum(to), 5), float(rank)).cuda(), to, source, group).wait()
    exchanged = torch.equal(arrived.cpu(), torch.full((sum(source), 5), rank + 1.0))
    results = {"K/V exchange": exchanged}
    for dtype in (torch.float64, torch.int64, torch.uint8, torch.bool):
        value = torch.tensor([rank == ranks - 1], dtype=dtype, device="cuda")
        dist.all_reduce(value, dist.ReduceOp.MAX)
        results[f"all-reduce of {str(dtype).removeprefix('torch.')}"] = value.item() == 1
    verdicts = {subject: not _worst(not passed) for subject, passed in results.items()}
    return [Finding.of_check(s, "exact" if ok else "wrong", ok) for s, ok in verdicts.items()]


def fused_kernels() -> list[Finding]:
    """Each kernel and its gradients, against float64 on the host."""
    attention = partial(kernels.grouped_attention, allowed=None, causal=True, dropout=0, scale=0.2)
    cases: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
        "attention": (attention, [(2, 6, 37, 32), (2, 2, 37, 32), (2, 2, 37, 32)]),
        "RMSNorm": (partial(kernels.rms_norm, epsilon=1e-5), [(37, 2, 72), (72,)]),
        "SwiGLU": (kernels.swiglu, [(37, 2, 106)]),
        "experts": (_three_experts, [(37, 72), (40, 72), (40, 72), (40, 72)]),
    }
    findings = []
    for name, (kernel, shapes) in cases.items():
        errors = {
            dtype: _worst(_kernel_error(kernel, shapes, dtype)) for dtype in _KERNEL_TOLERANCE
        }
        detail = ", ".join(f"{error:.0e} in {dtype}" for dtype, error in errors.items())
        passed = all(error <= _KERNEL_TOLERANCE[dtype] for dtype, error in errors.items())
        findings.append(Finding.of_check(name, f"off by {detail}", passed))
    return findings


def _three_experts(tokens: Tensor, *weights: Tensor) -> Tensor:
    return expert_product(tokens / 8, list(weights), [20, 0, 17], into_main_grad=False)


def _kernel_error(
    kernel: Callable[..., Tensor], shapes: list[tuple[int, ...]], dtype: torch.dtype
) -> float:
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]

    def results(tensors: list[Tensor]) -> list[Tensor]:
        output = kernel(*(tensor.requires_grad_() for tensor in tensors))
        gradients = torch.autograd.grad(output.sin().sum(), tensors)
        return [each.detach().cpu().double() for each in (output, *gradients)]

    exact = results([tensor.double() for tensor in inputs])
    pairs = zip(results([tensor.cuda() for tensor in inputs]), exact, strict=True)
    # An expert without tokens has a gradient of zero.
    errors = [(ours - true).norm() / true.norm().clamp(min=1e-30) for ours, true in pairs]
    return torch.stack(errors).max().item()


def small_model() -> list[Finding]:
    ranks = dist.get_world_size()
    groups = ranks + 1
    shape = ModelShape(72, 3 * groups, groups, 16, 48 * ranks + 1, True, 128 * ranks + 1)
    job = Job(shape, layers=2, length=16 * ranks + 1, steps=4)
    losses, expected = map(torch.tensor, training.losses_beside_one_rank(job))
    gap = _worst((losses / expected - 1).abs().max().item())
    detail = f"{shape.heads} heads in {groups} groups at TP {ranks}: {gap:.0e} from one rank's loss"
    return [Finding.of_check("model", detail, gap <= demo.TOLERANCE)]


CHECKS = (strategies, other_collectives, fused_kernels, small_model)
