"""Fixes gradient reduction and saving with tied embeddings and multi-token prediction (MTP).

The last pipeline stage computes its logits from its own copy of the embedding. Stock still
allocates the output layer's weight there, and that weight never gets a gradient.
"""

from __future__ import annotations

from collections.abc import Callable

from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch.nn import Parameter

from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.upstream_fixes import fixes, permalink


@patch(
    "megatron.core.distributed.distributed_data_parallel"
    ":DistributedDataParallel._make_backward_post_hook",
    reason="With overlap_grad_reduce, a bucket waits for the gradient of a weight that is unused.",
    upstream=permalink("core/models/gpt/gpt_model.py", 249),
)
def report_unused_weight(
    call: Call, wrapper: DistributedDataParallel, param: Parameter
) -> Callable[..., None]:
    hook = call()
    if not getattr(param, "shared_embedding", False) or not (model := _user_of(param, wrapper)):
        return hook
    keep_the_lookups_gradient(param)
    unused = model.output_layer.weight
    if unused is None or not (unused.requires_grad and wrapper.ddp_config.overlap_grad_reduce):
        return hook

    def report_both(*arguments: object) -> None:
        hook(*arguments)
        wrapper.param_to_bucket_group[unused].register_grad_ready(unused)

    return report_both


@fixes(permalink("core/models/common/language_module/language_module.py", 197))
def keep_the_lookups_gradient(embedding: Parameter) -> None:
    """With `gradient_accumulation_fusion`, DDP would take the logits' gradient for all there is."""
    vars(embedding)["zero_out_wgrad"] = True


def _user_of(embedding: Parameter, wrapper: DistributedDataParallel) -> LanguageModule | None:
    """Returns the stage that uses `embedding` both for MTP's lookups and for its logits."""
    for model in wrapper.modules():
        is_tied = getattr(model, "share_embeddings_and_output_weights", False)
        has_both = getattr(model, "mtp_process", False) and hasattr(model, "output_layer")
        if is_tied and has_both and model.shared_embedding_or_output_weight() is embedding:
            return model
    return None


@patch(
    "megatron.core.models.common.language_module.language_module"
    ":LanguageModule.tie_embeddings_and_output_weights_state_dict",
    reason="It asserts that the output layer has no weight, though it has allocated one.",
    upstream=permalink("core/models/common/language_module/language_module.py", 343),
)
def save_unused_weight(
    call: Call,
    model: LanguageModule,
    sharded_state_dict: dict,
    output_layer_weight_key: str,
    first_stage_word_emb_key: str,
) -> None:
    """Lists the unused weight as a replica, which is not stored: the optimizer needs an entry."""
    has_mtp = getattr(model, "mtp_process", False)
    unused = sharded_state_dict.pop(output_layer_weight_key, None) if has_mtp else None
    call()
    if unused is not None:
        unused.key, unused.replica_id = first_stage_word_emb_key, (2, *unused.replica_id[1:])
        unused.allow_shape_mismatch = True
        sharded_state_dict[output_layer_weight_key] = unused
