"""Multi-token prediction, whose projection may have uneven shards."""

from __future__ import annotations

from contextlib import nullcontext

from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import forward_context, functions
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import axes
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.policy import decisions
from mindspeed_tp_patches.shards import mappings

MTP = "megatron.core.transformer.multi_token_prediction"


@patch(
    f"{MTP}:{mappings.GATHER_FEATURES}",
    only_here=True,
    part="MTP",
    reason="Here it gathers the projection's output, which needs no size exchange.",
)
def gather_projected(call: Call, input_: Tensor, group: ProcessGroup | None) -> Tensor:
    model = forward_context.current().model
    if model is None:
        return mappings.gather_features(call, input_, group)
    decision, group = decision_of(model), mappings.peers(group)
    split = mappings.uneven(decision.layout.splits.get(axes.MTP) if decision else None)
    return functions.gather(input_, split, group, dim=-1) if split and group else call()


@patch(
    f"{MTP}:MultiTokenPredictionLayer.__init__",
    part="MTP",
    reason="It builds its projection from a size, and does not name the axis.",
)
def build_mtp_layer(call: Call, layer: object) -> None:
    is_in_a_model, decision, _ = decisions.construction.get()
    with decisions.constructing(decision, axes.MTP) if is_in_a_model else nullcontext():
        call()
