"""verl's fused log-probabilities, whose Triton kernels read the output layer's weight directly."""

from __future__ import annotations

import importlib
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from torch import Tensor

from mindspeed_tp.layers import parameters
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.reasons import Reasons
from mindspeed_tp_patches.engine import Call, patch, temporary


@patch(
    "verl.models.mcore.model_forward_fused:linear_cross_entropy",
    only_here=True,
    reason="Its kernels take all shards of the vocabulary to be equal.",
)
def log_probs_and_entropy(call: Call) -> tuple[Tensor, Tensor]:
    """Maps `[tokens, batch, hidden]` and this rank's rows of the weight to two `[tokens]`."""
    hidden, weight, labels, *options, group = call.args
    owner, spec = parameters.owner_of(weight), parameters.spec_of(weight)
    if owner is None or spec is None:
        return call()
    layer: Any = owner[0]
    if not layer.config.sequence_parallel:  # verl leaves each rank its part of the gradient.
        hidden = copy_to_tensor_model_parallel_region(hidden, group)
    if len(set(spec.split.sizes)) == 1:
        return call.original(hidden, weight, labels, *options, group)
    if not all(spec.split.sizes):
        option = "use_fused_kernels"
        raise refusals.refusal("fused_log_probs", Reasons.of_shards(spec.split), option)
    # The kernels take this rank's first token to be rank x its rows.
    labels = labels + (group.rank() * len(weight) - spec.own[0].start)
    kernels = importlib.import_module("verl.utils.kernel.kernels")
    collectives = SimpleNamespace(**vars(dist) | {"all_reduce": _all_reduce})
    with temporary.attributes(kernels, dist=collectives):
        return call.original(hidden, weight, labels, *options, group)


def _all_reduce(tensor: Tensor, op: dist.ReduceOp, group: dist.ProcessGroup) -> None:
    """The largest logits come as `[tokens, blocks of rows]`, and the ranks' blocks may differ.

    The kernels use only each token's largest, so that is what travels.
    """
    reduced = tensor.amax(1, keepdim=True) if op == dist.ReduceOp.MAX else tensor
    dist.all_reduce(reduced, op, group)
    tensor.copy_(reduced)
