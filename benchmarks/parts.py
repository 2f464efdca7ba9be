"""The collectives and the two linear layers by themselves."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import timing
from mindspeed_tp.collectives import sequence_length
from mindspeed_tp.collectives.strategies import STRATEGIES
from mindspeed_tp.layout import Split
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.local_ranks.pool import RankPool

LENGTH, HIDDEN, FEATURES = 1023, 576, 1535


def measure(ranks: int, rounds: int) -> dict[str, Any]:
    with closing(RankPool(ranks)) as pool:
        results = pool.run(_measure_on_rank, rounds)
    return {
        part: {
            name: timing.summary(
                [max(times) for times in zip(*(r[part][name] for r in results), strict=True)]
            )
            for name in contenders
        }
        for part, contenders in results[0].items()
    }


def _measure_on_rank(rounds: int) -> dict[str, dict[str, list[float]]]:
    from megatron.core import parallel_state, tensor_parallel

    ranks = dist.get_world_size()
    parallel_state.initialize_model_parallel(ranks)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    group, rows = parallel_state.get_tensor_model_parallel_group(), Split.of_sequence(LENGTH, ranks)
    local = torch.randn(rows.sizes[group.rank()], HIDDEN, device="cuda")
    whole = torch.randn(LENGTH, HIDDEN, device="cuda")

    def collective(start: Callable[..., Any], tensor: torch.Tensor) -> Callable[[], object]:
        return lambda: start(tensor, rows, group).wait()

    parts = {
        "gather": {name: collective(s.gather, local) for name, s in STRATEGIES.items()},
        "reduce-scatter": {
            name: collective(s.reduce_scatter, whole) for name, s in STRATEGIES.items()
        },
        **{
            f"{kind} linear": {
                "unaligned": _linear_pass(kind, FEATURES, LENGTH),
                "stock, padded": _linear_pass(
                    kind, round_up(FEATURES, ranks), round_up(LENGTH, ranks)
                ),
            }
            for kind in ("column", "row")
        },
    }
    return {
        part: timing.alternate({name: partial(timing.timed, f) for name, f in each.items()}, rounds)
        for part, each in parts.items()
    }


def _linear_pass(kind: str, features: int, length: int) -> Callable[[], object]:
    """Forward and backward under sequence parallelism. Sizes that divide get stock's layer."""
    from megatron.core import ModelParallelConfig, tensor_parallel

    ranks, rank = dist.get_world_size(), dist.get_rank()
    config = ModelParallelConfig(tensor_model_parallel_size=ranks, sequence_parallel=True)
    options = {"config": config, "init_method": torch.nn.init.normal_, "bias": False}
    if kind == "column":
        layer = tensor_parallel.ColumnParallelLinear(HIDDEN, features, **options)
        rows = Split.of_sequence(length, ranks).sizes[rank]
    else:
        options.update(input_is_parallel=True, skip_bias_add=False)
        layer, rows = tensor_parallel.RowParallelLinear(features, HIDDEN, **options), length
    x = torch.randn(rows, 1, layer.weight.size(1), device="cuda", requires_grad=True)

    def forward_and_backward() -> None:
        with sequence_length(length):
            output, _ = layer(x)
        torch.autograd.grad(output, (x, layer.weight), output.detach())

    return forward_and_backward
