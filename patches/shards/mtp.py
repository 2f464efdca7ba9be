"""Multi-token prediction, where it takes the shards of its projection and vocabulary as equal."""

from __future__ import annotations

from megatron.core.models.gpt.gpt_model import GPTModel
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp.collectives import forward_context, functions
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.policy import modules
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
    decision, group = modules.unaligned_decision(model), mappings.peers(group)
    split = mappings.uneven(decision.layout.mtp_projection if decision else None)
    return functions.gather(input_, split, group, dim=-1) if split and group else call()


@patch(
    "megatron.core.models.gpt.gpt_model:GPTModel.sharded_state_dict",
    part="MTP",
    reason="It places multi-token prediction's copy of the embedding at an even offset.",
)
def embedding_copy(call: Call, model: GPTModel, prefix: str) -> dict[str, object]:
    described = call()
    has_copy = model.mtp_process and not model.pre_process
    if has_copy and (layer := modules.first_in(model.embedding, ShardedLayer)):
        key = f"{prefix}embedding.word_embeddings.weight"
        described[key] = layer.describe_shard(described[key], "weight")
    return described
