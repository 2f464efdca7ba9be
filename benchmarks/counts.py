"""Each rank's FLOPs and bytes, traced on fake tensors. These are counts, not timings."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import one_rank
from mindspeed_tp import environment
from mindspeed_tp.collectives import sequence_length
from mindspeed_tp.layout import ModelShape, Split, alternatives, load_balancing, plan, traffic, work
from mindspeed_tp.layout.cost import WeightCounts
from mindspeed_tp.layout.patterns import ATTENTION, DENSE_LAYER, MLP
from mindspeed_tp.layout.step import BF16_BYTES, Step

LENGTHS = (2048, 32768)
#: For each block, its counts by name.
Trace = dict[str, Counter[str]]


class Counts(TorchDispatchMode):
    """Adds up the FLOPs of matrix products and attention, and the bytes sent to other ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.totals: Counter[str] = Counter()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function._opname
        if name in ("mm", "addmm", "addmm_"):
            activations, weight = args[-2:]  # [tokens, inner] and [inner, outer]
            self.totals["flops"] += 2 * activations.numel() * weight.size(1)
        elif name == "_scaled_dot_product_flash_attention_for_cpu":
            self.totals["flops"] += _attention_flops(*args[:3], is_causal=args[4:5] == (True,))
        elif name == "_scaled_dot_product_flash_attention_for_cpu_backward":
            self.totals["flops"] += 2 * _attention_flops(*args[1:4], is_causal=args[7])
        elif function.namespace == "c10d":
            self.totals["sent_bytes"] += _sent_bytes(name, args)
        return function(*args, **kwargs or {})


def _attention_flops(query: Any, key: Any, value: Any, is_causal: bool) -> int:
    batch, heads, queries, size = query.shape
    pairs = queries * (queries + 1) // 2 if is_causal else queries * key.size(2)
    return 2 * batch * heads * pairs * (size + value.size(3))


def _sent_bytes(name: str, args: Any) -> int:
    group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
    others = group.size() - 1
    if name == "_allgather_base_":
        return others * args[1].nbytes
    if name == "allgather_":
        return others * args[1][0].nbytes
    if name == "_reduce_scatter_base_":
        return others * args[0].nbytes
    if name == "allreduce_":
        return 2 * others * args[0][0].nbytes // group.size()
    assert name == "alltoall_base_", name
    outgoing, rows = args[1], args[4] or [1] * group.size()
    return outgoing.nbytes * (sum(rows) - rows[group.rank()]) // max(sum(rows), 1)


def count_rank(shape: ModelShape, ranks: int, rank: int, lengths: Sequence[int]) -> list[Trace]:
    """Forward and backward of one attention block, one MLP and the output layer, in bf16."""
    from benchmarks.megatron_model import make_config, make_model

    one_rank.become(rank, ranks)
    os.environ[environment.FORCE] = "1"
    options = {"perform_initialization": False, "use_cpu_initialization": True}
    with FakeTensorMode(allow_non_fake_inputs=True):
        config = make_config(shape, 1, torch.bfloat16, **options)
        model = make_model(config, shape, max(lengths))
        return [_count_blocks(model, length, ranks, rank) for length in lengths]


def _count_blocks(model: Any, length: int, ranks: int, rank: int) -> Trace:
    layer, embedding = model.decoder.layers[0], model.embedding.word_embeddings
    rows, hidden = Split.of_sequence(length, ranks).sizes[rank], model.config.hidden_size
    x = torch.empty(rows, 1, hidden, dtype=torch.bfloat16, requires_grad=True)
    with sequence_length(length):
        return {
            "attention": count(layer.self_attention, layer.self_attention, x, None),
            "mlp": count(layer.mlp, layer.mlp, x),
            "output": count(model.output_layer, embedding, x, embedding.weight),
        }


def count(block: Any, holder: torch.nn.Module, *inputs: Any) -> Counter[str]:
    with Counts() as counts:
        output, _ = block(*inputs)
        output.backward(torch.zeros_like(output))
    matrices = sum(p.nbytes for p in holder.parameters() if p.dim() == 2)
    return counts.totals + Counter(matrix_bytes=matrices)


def count_pair(
    shape: ModelShape, layers: int, ranks: int, lengths: Sequence[int] = LENGTHS
) -> list[dict[str, Any]]:
    """For each length. It runs on a pool of one rank, whose process group it replaces."""
    by_rank = [count_rank(shape, ranks, rank, lengths) for rank in range(ranks)]
    return [
        _beside_predictions(shape, Step(DENSE_LAYER * layers, length), traces)
        for length, traces in zip(lengths, zip(*by_rank, strict=True), strict=True)
    ]


def _beside_predictions(shape: ModelShape, step: Step, traces: Sequence[Trace]) -> dict[str, Any]:
    repeats = {"attention": step.blocks(ATTENTION), "mlp": step.blocks(MLP), "output": 1}
    ranks = len(traces)
    layout, balancing_cost = (
        plan(shape, ranks),
        load_balancing.cost_on("cpu", environment.load_balancing()),
    )
    entries = WeightCounts.of_layout(layout)
    matrices = {"attention": entries.attention, "mlp": entries.mlp, "output": entries.vocabulary}
    flops_per_work = 6 * step.length  # Backward is twice forward, and a multiply-add is two FLOPs.
    predicted = {
        "flops": {
            block: [flops_per_work * each for each in shares]
            for block, shares in work.of_layout(layout, step, balancing_cost).blocks.items()
        },
        "sent_bytes": traffic.of_layout(layout, step, balancing_cost),
        "matrix_bytes": {b: matrices[b].scaled(n * BF16_BYTES).sizes for b, n in repeats.items()},
    }
    counted = {
        key: {b: tuple(n * trace[b][key] for trace in traces) for b, n in repeats.items()}
        for key in predicted
    }
    errors = {
        key: max(
            abs(expected / found - 1)
            for block in repeats
            for expected, found in zip(predicted[key][block], counted[key][block], strict=True)
        )
        for key in predicted
    }
    useful = work.of_stock(shape, ranks, step).total
    padded = work.of_stock(alternatives.padded(shape, ranks), ranks, step)
    return {
        "tp": ranks,
        "length": step.length,
        **counted,
        "prediction_errors": errors,
        "device_use": work.Work(counted["flops"], [1] * len(traces)).device_use(
            flops_per_work * useful
        ),
        "predicted_use_without_sharing": work.of_layout(layout, step, None).device_use(useful),
        "predicted_padded_use": padded.device_use(useful),
        "largest_dividing_use": alternatives.largest_dividing(shape, ranks) / ranks,
    }
