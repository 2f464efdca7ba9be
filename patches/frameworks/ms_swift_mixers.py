"""mcore-bridge's Gated DeltaNet, which orders its rows by key head, and its Mamba's weights."""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn import Module

from mindspeed_tp import sharding
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.shard_spec import ShardSpec
from mindspeed_tp.layers.state import decision_of, state_of
from mindspeed_tp.layout.queries import overlap, shifted
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.frameworks.ms_swift import on_one_rank
from mindspeed_tp_patches.shards import gated_delta_net

LAYER = "mcore_bridge.model.modules.gated_delta_net:GatedDeltaNet"


@patch(f"{LAYER}.__init__", reason="Its rows are in another order than Megatron's.")
def build(call: Call, layer: Module, config: Any) -> None:
    if type(layer) is call.target.owner and not config.linear_decoupled_in_proj:
        state_of(layer).reorder = partial(_by_key_head, config.linear_num_key_heads)
    call()


def _by_key_head(groups: int, spec: ShardSpec) -> ShardSpec:
    """Finds the same shards in a weight that has each key head's part of all sections in turn."""
    if not spec.sections:
        return spec
    widths = [size // groups for size in spec.sections.values()]
    # Each piece is a run in Megatron's order, and how far it lies from there.
    pieces = []
    for width, before in zip(widths, accumulate(widths, initial=0), strict=False):
        for group in range(groups):
            start = before * groups + group * width
            pieces.append((range(start, start + width), group * sum(widths) + before - start))
    ranges = tuple(
        tuple(
            shifted(part, shift)
            for run in own
            for piece, shift in pieces
            if (part := overlap(run, piece))
        )
        for own in spec.ranges
    )
    return ShardSpec(spec.dim, ranges)


@patch(f"{LAYER}.forward", reason="It takes its key heads to be equal on all ranks.")
def run(call: Call, layer: Module) -> object:
    if decision_of(layer) is None:
        return call()
    names = "hidden_states", "inference_context", "packed_seq_params", "inference_params"
    return gated_delta_net.run(call, layer, *map(call.argument, names))


@patch(
    f"{LAYER}._set_linear_sequence_parallel",
    reason="Its linears then see all tokens, but Megatron still sums their replicated gradients.",
)
def without_sequence_parallelism(call: Call, layer: Module) -> list[tuple[Module, bool]]:
    changed = call()
    for linear, _ in changed:
        for parameter in linear.parameters():
            vars(parameter)["sequence_parallel"] = False
    return changed


@patch(
    "mcore_bridge.model.gpts.nemotron_h:NemotronHBridge._set_mamba_packed",
    reason="It splits and gathers each section in equal shards.",
)
def convert_sections(call: Call, bridge: object, mg_param: Tensor | None, to_mcore: bool) -> None:
    if mg_param is None or not parameters.uneven_spec_of(mg_param):
        return call()
    if to_mcore:
        return on_one_rank(call)()
    return on_one_rank(call)(mg_param=SimpleNamespace(data=sharding.gather(mg_param)))
