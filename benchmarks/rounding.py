"""The error of a gradient in bf16: one model on the same kernels and ranks, cut in several ways.

A float32 model trains. At each step both it and its bf16 twin get the same rounded weights and
the same batch, so no error carries over from one step to the next.
"""

from __future__ import annotations

import os
from collections import defaultdict
from contextlib import closing, nullcontext
from dataclasses import replace
from math import exp, log
from statistics import mean, stdev
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist

from mindspeed_tp import environment
from mindspeed_tp.cli.demo.job import Job
from mindspeed_tp.layout import ModelLayout, ModelShape, Split, decision, plan
from mindspeed_tp.local_ranks.pool import RankPool

SHAPE = ModelShape(hidden=96, heads=12, groups=3, head_size=8, ffn=264, gated=True, vocabulary=999)
EVEN = "3 ranks, even"


class Cut(NamedTuple):
    ranks: int
    is_uneven: bool = False
    shares: bool = False


CUTS = {
    "1 rank": Cut(1),
    EVEN: Cut(3),
    "3 ranks, uneven": Cut(3, is_uneven=True),
    "3 ranks, uneven, sharing": Cut(3, is_uneven=True, shares=True),
}


def measure(steps: int) -> dict[str, Any]:
    """For each cut, the mean error of the whole gradient, and its ratio to the even cut's."""
    errors = {}
    for name, cut in CUTS.items():
        with closing(RankPool(cut.ranks)) as pool:
            errors[name] = pool.run(_errors_by_step, cut, steps)[0]
    results = {}
    for name, by_part in errors.items():
        logs = {
            part: [log(a / b) for a, b in zip(by_step, errors[EVEN][part], strict=True)]
            for part, by_step in by_part.items()
        }
        whole = logs.pop("whole")
        worst = max(logs, key=lambda part: mean(logs[part]))
        results[name] = {
            "error": mean(by_part["whole"]),
            "ratio": exp(mean(whole)),
            "standard_error": stdev(whole) / len(whole) ** 0.5,
            "worst_part": worst,
            "worst_ratio": exp(mean(logs[worst])),
        }
    return results


def _uneven(*arguments: Any) -> ModelLayout:
    """The planner would cut this model evenly. Here two of the KV groups span ranks."""
    layout = plan(*arguments)
    heads = replace(layout.attention, heads=Split((3, 4, 5)))
    return replace(
        layout, attention=heads, ffn=Split((97, 88, 79)), vocabulary=Split((350, 333, 316))
    )


def _errors_by_step(cut: Cut, steps: int) -> dict[str, list[float]]:
    from megatron.core import parallel_state

    from mindspeed_tp.cli.demo import training

    os.environ.update({environment.FORCE: "1", environment.SHARE: str(int(cut.shares))})
    parallel_state.initialize_model_parallel(cut.ranks)
    job = Job(SHAPE, layers=2, length=63, steps=steps)
    with patch.object(decision, "plan", _uneven) if cut.is_uneven else nullcontext():
        exact, half = (training.in_ddp(replace(job, bf16=bf16)) for bf16 in (False, True))
    weights = [each.detach().clone() for each in exact.parameters()]
    optimizer, errors = torch.optim.Adam(weights, lr=1e-3), defaultdict(list)
    for _, text in zip(range(steps), training.batches(job), strict=False):
        for model in (exact, half):
            for parameter, weight in zip(model.parameters(), weights, strict=True):
                parameter.data.copy_(weight.bfloat16())
            training.backward(model, iter([text]), job)
        for part, error in _relative_errors(half, exact).items():
            errors[part].append(error)
        for weight, parameter in zip(weights, exact.parameters(), strict=True):
            weight.grad = parameter.main_grad
        optimizer.step()
    return dict(errors)


def _relative_errors(half: Any, exact: Any) -> dict[str, float]:
    """In the L2 norm, for each parameter and for all together."""
    squares = {}
    for (name, truth), found in zip(exact.named_parameters(), half.parameters(), strict=True):
        own = torch.stack([found.main_grad - truth.main_grad, truth.main_grad]).flatten(1)
        squares[name] = own.square().sum(1)
        if getattr(truth, "tensor_model_parallel", False):
            dist.all_reduce(squares[name])
    squares["whole"] = sum(squares.values())
    return {name: (error / size).sqrt().item() for name, (error, size) in squares.items()}
