"""The checks of `mindspeed-tp doctor` that run on every rank. All ranks get the same findings."""

from __future__ import annotations

import os
import pkgutil

import torch
import torch.distributed as dist

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.cli.demo import command as demo
from mindspeed_tp.cli.demo import training
from mindspeed_tp.cli.demo.job import Job
from mindspeed_tp.cli.doctor import balancing, kernels, speeds
from mindspeed_tp.cli.doctor.findings import Finding
from mindspeed_tp.cli.doctor.ranks import median_seconds, world, worst
from mindspeed_tp.collectives.strategies import ALL_STRATEGIES, STRATEGIES, Strategy, strategy_for
from mindspeed_tp.collectives.transfers import all_to_all
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import ModelShape, Split
from mindspeed_tp.local_ranks.pool import shares_a_gpu
from mindspeed_tp_patches.engine import versions

_TIMED_SHAPE = (2049, 2048)
_WRITER = "megatron.core.dist_checkpointing.strategies.filesystem_async:FileSystemWriterAsync"


def strategies() -> list[Finding]:
    group = world()
    sample = torch.zeros(1).cuda()
    findings = [Finding("ranks", f"{group.size()} over {dist.get_backend()}")]
    used = strategy_for(group, sample)
    if dist.get_backend() == "gloo" and not sample.is_cpu:
        hint = f"NCCL is not checked. For that, use at most {torch.cuda.device_count()} ranks"
        findings.append(Finding("shared GPU", hint, "note"))
        used = STRATEGIES["broadcast"] if used is STRATEGIES["shared_memory"] else used
    # HCCL's own calls are in beta, so they are tried only when asked for.
    asked = environment.choice(environment.COLLECTIVES, ALL_STRATEGIES)
    for name in dict.fromkeys([*STRATEGIES, asked or "padded"]):
        strategy = ALL_STRATEGIES[name]
        if name == "shared_memory" and not sample.is_cpu:
            continue
        try:
            exact = not worst(not _is_exact(strategy, group))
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
            # Each sum has two terms, both small whole numbers, so even bfloat16 is exact.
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
    own = whole[: split.sizes[group.rank()]]
    gather = 1000 * median_seconds(lambda: strategy.gather(own, split, group).wait())
    scatter = 1000 * median_seconds(lambda: strategy.reduce_scatter(whole, split, group).wait())
    return f"16 MiB: gather {gather:.2f} ms, reduce-scatter {scatter:.2f} ms"


def other_collectives() -> list[Finding]:
    group = world()
    ranks, rank = group.size(), group.rank()
    # Send to the previous rank, as the K/V exchange does: the first and last have empty buffers.
    to, source = ([int(peer == rank + step) for peer in range(ranks)] for step in (-1, 1))
    arrived = all_to_all(torch.full((sum(to), 5), float(rank)).cuda(), to, source, group).wait()
    exchanged = torch.equal(arrived.cpu(), torch.full((sum(source), 5), rank + 1.0))
    results = {"K/V exchange": exchanged}
    for dtype in (torch.float64, torch.int64, torch.uint8, torch.bool):
        value = torch.tensor([rank == ranks - 1], dtype=dtype, device="cuda")
        dist.all_reduce(value, dist.ReduceOp.MAX)
        results[f"all-reduce of {str(dtype).removeprefix('torch.')}"] = value.item() == 1
    all_ranks = {subject: not worst(not passed) for subject, passed in results.items()}
    return [Finding.of_check(s, "exact" if ok else "wrong", ok) for s, ok in all_ranks.items()]


def fused_kernels() -> list[Finding]:
    return [
        kernels.finding(name, {dtype: worst(e) for dtype, e in kernels.errors_of(name).items()})
        for name in kernels.names()
    ]


def saving() -> list[Finding]:
    """Checks that a forked checkpoint writer can read tensors that were copied to the host."""
    if not versions.FORKS_TO_SAVE.hold():
        return []
    writer = pkgutil.resolve_name(_WRITER)
    ones = torch.ones(1 << 20).cuda()
    bucket: tuple = ("file", "key", ([], [(None, ones)]))
    ((_, _, (_, [(_, staged)])),) = writer.preload_tensors([bucket], True)
    array = staged.numpy()
    if (child := os.fork()) == 0:
        os._exit(int(array.min() != 1))
    passed = not worst(os.waitpid(child, 0)[1] != 0)
    detail = f"a forked writer {'reads' if passed else 'cannot read'} the copy on the host"
    return [Finding.of_check("saving", detail, passed)]


def small_model() -> list[Finding]:
    ranks = dist.get_world_size()
    groups = ranks + 1
    shape = ModelShape(72, 3 * groups, groups, 16, 48 * ranks + 1, True, 128 * ranks + 1)
    job = Job(shape, layers=2, length=16 * ranks + 1, steps=4)
    losses, expected = map(torch.tensor, training.losses_beside_one_rank(job))
    gap = worst((losses / expected - 1).abs().max().item())
    detail = f"{shape.heads} heads in {groups} groups at TP {ranks}: {gap:.0e} from one rank's loss"
    return [Finding.of_check("model", detail, gap <= demo.TOLERANCE)]


def load_balancing() -> list[Finding]:
    """Measures the cost of attention load balancing, and gives the setting for it."""
    if dist.get_world_size() == 1:
        return []
    is_crowded = _ranks_share_devices()
    cost, speed = balancing.measure(is_crowded)
    per_byte, per_call, per_pack, per_length = (1000 * each / speed for each in cost)
    detail = (
        f"{per_call:.1f} ms a call and {2**20 * per_byte:.2f} ms a MiB; "
        f"new lengths add {per_pack:.1f} ms if packed, else {per_length:.1f} ms"
    )
    if is_crowded:
        setting = Finding("its setting", "none, since the ranks share devices", "note")
    else:
        numbers = ",".join(f"{each:.2g}".replace("e+0", "e").replace("+", "") for each in cost)
        setting = Finding("its setting", f"{environment.SHARE}={numbers}")
    return [Finding("load balancing", detail), setting]


def weights() -> list[Finding]:
    """Measures each rank's speed, and gives the weights for one TP group of all ranks."""
    if dist.get_world_size() == 1:
        return []
    found = speeds.measure()
    detail = ", ".join(f"{each / 1e12:.3g}" for each in found)
    if _ranks_share_devices():
        setting = Finding("their weights", "none, since the ranks share devices", "note")
    else:
        numbers = ",".join(f"{each / max(found):.2f}" for each in found)
        advice = "; within 10%, so leave it unset" if min(found) > 0.9 * max(found) else ""
        setting = Finding("their weights", f"{environment.WEIGHTS}={numbers}{advice}")
    return [Finding("speeds", f"{detail} TFLOP/s"), setting]


def _ranks_share_devices() -> bool:
    local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    lacks_cores = current_backend().is_host and local_ranks > (os.cpu_count() or 1)
    return bool(worst(lacks_cores or shares_a_gpu(local_ranks)))


CHECKS = (
    strategies,
    other_collectives,
    fused_kernels,
    saving,
    small_model,
    load_balancing,
    weights,
)
