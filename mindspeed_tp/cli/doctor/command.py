"""`mindspeed-tp doctor`: checks what is installed, and whether it computes correctly."""

from __future__ import annotations

import argparse
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import timedelta

from mindspeed_tp import environment
from mindspeed_tp.cli.doctor import setup
from mindspeed_tp.cli.doctor.findings import Finding
from mindspeed_tp.cli.text import positive
from mindspeed_tp.layout import limits

_TIMEOUT = 600


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check the installation and the devices",
        description="Reports the device, versions, patches and kernels. With --ranks, or under "
        "torchrun, it also checks the collectives and a small model, and measures the cost of "
        "attention load balancing and each rank's speed. Exits with 1 on a fault.",
    )
    parser.add_argument("--ranks", type=positive, metavar="N", help="start N ranks for the checks")
    parser.set_defaults(handler=run)


def run(flags: argparse.Namespace) -> int:
    launched = "TORCHELASTIC_RUN_ID" in os.environ
    if launched and flags.ranks:
        raise ValueError("torchrun has already started the ranks. Leave out --ranks.")
    limits.require_at_most(limits.MAX_LOCAL_RANKS, flags.ranks or 0, "--ranks")
    warnings.simplefilter("ignore")  # Megatron lists each optional package that is absent.
    environment.speeds()  # A mistyped value is reported. The checks and timings use equal shards.
    os.environ.pop(environment.WEIGHTS, None)
    faults = _report(setup.findings())
    if not faults and launched:
        faults = _report(_check_launched_ranks())
    elif not faults and flags.ranks:
        faults = _report(_check_new_ranks(flags.ranks))
    if faults:
        summary = f"Faults: {', '.join(faults)}."
    elif launched or flags.ranks:
        summary = "All checks passed."
    else:
        summary = "The set-up is sound. --ranks N also checks the collectives and a model."
    if environment.is_first_rank():
        print(f"\n{summary}", flush=True)
    return 1 if faults else 0


def _report(findings: Iterable[Finding]) -> list[str]:
    """Prints each finding at once, in case a later check crashes. Returns the failed subjects."""
    faults = []
    for finding in findings:
        failed = finding.status == "FAIL"
        if environment.is_first_rank():
            print(finding, flush=True)
        elif failed:  # The first rank may not have this fault.
            print(f"{finding} (rank {os.environ.get('RANK')})", flush=True)
        if failed:
            faults.append(finding.subject)
    return faults


def _check_new_ranks(ranks: int) -> Iterator[Finding]:
    from mindspeed_tp.cli.doctor.checks import CHECKS
    from mindspeed_tp.local_ranks.pool import RankFailure, RankPool

    with closing(RankPool(ranks)) as pool:
        for check in CHECKS:
            try:
                yield from pool.run(check, timeout=_TIMEOUT)[0]
            except RankFailure as failure:
                yield Finding(check.__name__, str(failure), "FAIL")
                return


def _check_launched_ranks() -> Iterator[Finding]:
    import torch
    import torch.distributed as dist

    from mindspeed_tp.cli.doctor.checks import CHECKS
    from mindspeed_tp.local_ranks.pool import take_device

    backend = take_device(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    dist.init_process_group(backend, timeout=timedelta(seconds=_TIMEOUT))
    for check in CHECKS:
        yield from check()
    torch.cuda.synchronize()
    dist.destroy_process_group()
