"""Each rank's FLOPs and bytes, traced on fake tensors. These are counts, not timings."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.models import MODELS
from mindspeed_tp import environment
from mindspeed_tp.collectives import sequence_length
from mindspeed_tp.layout import ModelShape, Split, alternatives, cost, plan

LENGTH = cost.REFERENCE_LENGTH


class Counts(TorchDispatchMode):
    """Adds up the FLOPs of matrix products and attention, and the bytes handed to collectives."""

    def __init__(self) -> None:
        super().__init__()
        self.totals: Counter[str] = Counter()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function._opname
        if name in ("mm", "addmm", "addmm_"):
            left, right = args[-2:]
            self.totals["flops"] += 2 * left.numel() * right.size(1)
        elif name.startswith("_scaled_dot_product"):
            # Two products forward and four backward, over the causal half of the scores.
            products, query = (4, args[1]) if "backward" in name else (2, args[0])
            self.totals["flops"] += products * query.numel() * query.size(2)
        elif function.namespace == "c10d":
            sent = args[0][0] if name == "allreduce_" else args[1]
            self.totals["collective_bytes"] += sent.nbytes
        return function(*args, **kwargs or {})


def count_rank(shape: ModelShape, ranks: int, rank: int) -> dict[str, dict[str, int]]:
    """Forward and backward of one attention block, one MLP and the output layer, in bf16."""
    from megatron.core import parallel_state

    from benchmarks.megatron_model import make_config, make_model

    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    parallel_state.initialize_model_parallel(ranks, create_gloo_process_groups=False)
    os.environ[environment.FORCE] = "1"
    options = {"perform_initialization": False, "use_cpu_initialization": True}
    with FakeTensorMode(allow_non_fake_inputs=True), sequence_length(LENGTH):
        model = make_model(make_config(shape, 1, torch.bfloat16, **options), shape, LENGTH)
        layer, embedding = model.decoder.layers[0], model.embedding.word_embeddings
        rows = Split.of_sequence(LENGTH, ranks).sizes[rank]
        x = torch.empty(rows, 1, shape.hidden, dtype=torch.bfloat16, requires_grad=True)
        return {
            "attention": _count(layer.self_attention, layer.self_attention, x, None),
            "mlp": _count(layer.mlp, layer.mlp, x),
            "output": _count(model.output_layer, embedding, x, embedding.weight),
        }


def _count(block: Any, holder: torch.nn.Module, *inputs: Any) -> dict[str, int]:
    saved = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with Counts() as counts, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output, _ = block(*inputs)
        output.backward(torch.empty_like(output))
    matrices = sum(p.nbytes for p in holder.parameters() if p.dim() == 2)
    return {**counts.totals, "matrix_bytes": matrices, "saved_bytes": sum(saved.values())}


def count_pair(name: str, ranks: int) -> dict[str, Any]:
    """On a pool of one rank, whose process group it replaces."""
    shape, layers = MODELS[name]
    repeats = {"attention": layers, "mlp": layers, "output": 1}
    traces = [count_rank(shape, ranks, rank) for rank in range(ranks)]

    def per_block(key: str) -> cost.Work:
        return cost.Work(
            {b: tuple(n * trace[b][key] for trace in traces) for b, n in repeats.items()}
        )

    layout, flops = plan(shape, ranks), per_block("flops")
    # Backward is twice forward, and a multiply-add is two FLOPs.
    predicted = [6 * LENGTH * work for work in cost.work(layout, layers).per_rank]
    predicted += [2 * count for count in cost.matrix_parameters(layout, layers, tied=True)]
    counted = flops.per_rank + per_block("matrix_bytes").per_rank
    padded = cost.even_work(alternatives.padded(shape, ranks), ranks, layers)
    return {
        "model": name,
        "tp": ranks,
        **{key: per_block(key).per_rank for key in traces[0]["mlp"]},
        "balance": flops.total / ranks / max(flops.per_rank),
        "balance_by_block": flops.device_use(),
        "prediction_error": max(abs(p / c - 1) for p, c in zip(predicted, counted, strict=True)),
        "predicted_padded_use": padded.device_use(flops.total / (6 * LENGTH)),
        "largest_dividing_use": alternatives.largest_dividing(shape, ranks) / ranks,
    }
