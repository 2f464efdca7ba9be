"""Patches Megatron's gathers and scatters for uneven sizes. Even sizes go to the original."""

from __future__ import annotations

from torch import Tensor
from torch.distributed import ProcessGroup, get_backend_config

from mindspeed_tp.collectives import forward_context, functions, history, sequence
from mindspeed_tp.collectives.history import record_features, registry_of
from mindspeed_tp.collectives.sizes import exchange_sizes
from mindspeed_tp.collectives.transfers import unwrapped
from mindspeed_tp.layout import Split
from mindspeed_tp.ops.logits import with_spare_columns
from mindspeed_tp_patches.engine import Call, never_compiled, patch, versions
from mindspeed_tp_patches.policy import modules

MAPPINGS = "megatron.core.tensor_parallel.mappings"
TRANSFORMER = "megatron.core.transformer"
GATHER_ROWS = "gather_from_sequence_parallel_region"
GATHER_FEATURES = "gather_from_tensor_model_parallel_region"

ROWS = "It needs equally many rows on all ranks."
FEATURES = "It needs equally many features on all ranks."
KNOWN = "Here the forward context has the split, so no sizes are exchanged."


def peers(group: ProcessGroup | None) -> ProcessGroup | None:
    """Returns the call's TP group, or None if it has only one rank."""
    group = modules.tp_group(group)
    return group if group is not None and group.size() > 1 else None


def given_split(sizes: list[int], rows: Tensor, group: ProcessGroup) -> Split | None:
    """Returns MoE's own sizes as a split, or None on NCCL, where stock's call handles them.

    gloo rejects unequal sizes, and HCCL is slow on them.
    """
    nccl = f"{rows.device.type}:nccl" in get_backend_config(unwrapped(group))
    return None if nccl else Split(tuple(sizes))


@patch(f"{MAPPINGS}:scatter_to_sequence_parallel_region", reason=ROWS)
@never_compiled
def scatter_rows(call: Call, input_: Tensor, group: ProcessGroup | None) -> Tensor:
    if (group := peers(group)) is None:
        return call()
    split = sequence.split_of_whole(len(input_), group)
    return call() if split.even else functions.scatter(input_, split, group)


@patch(f"{MAPPINGS}:reduce_scatter_to_sequence_parallel_region", reason=ROWS)
@never_compiled
def reduce_scatter_rows(
    call: Call, input_: Tensor, group: ProcessGroup | None, input_split_sizes: list[int] | None
) -> Tensor:
    if (group := peers(group)) is None:
        return call()
    if input_split_sizes is not None:
        split = given_split(input_split_sizes, input_, group)
    else:
        split = uneven(sequence.split_to_return(len(input_), group))
    return call() if split is None else functions.reduce_scatter(input_, split, group)


@patch(f"{MAPPINGS}:{GATHER_ROWS}", reason=ROWS)
@never_compiled
def gather_any_rows(
    call: Call, input_: Tensor, group: ProcessGroup | None, output_split_sizes: list[int] | None
) -> Tensor:
    """Gathers for an unknown caller, whose rows may not be the sequence in the forward context."""
    if (group := peers(group)) is None:
        return call()
    if output_split_sizes is not None or forward_context.current().given_length:
        return gather_recorded_rows(call, input_, group, output_split_sizes)
    known = sequence.known_split(group)
    if known.even if known else not history.in_process(group).has_uneven_rows:
        return call()
    return gather_by(uneven(sequence.exchanged_split(input_, group)), call, input_, group)


@patch(f"{TRANSFORMER}.moe.shared_experts:{GATHER_ROWS}", only_here=True, part="MoE", reason=KNOWN)
@patch(
    f"{TRANSFORMER}.multi_latent_attention:{GATHER_ROWS}",
    only_here=True,
    part="MLA",
    reason=KNOWN,
)
@never_compiled
def gather_recorded_rows(
    call: Call, input_: Tensor, group: ProcessGroup | None, output_split_sizes: list[int] | None
) -> Tensor:
    if (group := peers(group)) is None:
        return call()
    if output_split_sizes is not None:
        return gather_by(given_split(output_split_sizes, input_, group), call, input_, group)
    return gather_by(sequence.uneven_split_of_local(input_, group), call, input_, group)


def gather_by(split: Split | None, call: Call, local: Tensor, group: ProcessGroup) -> Tensor:
    """Gathers the rows of `local` according to `split`, or runs stock's `call` if that is None."""
    if split is None:
        return call()
    summed = call.argument("tensor_parallel_output_grad")
    return functions.gather(local, split, group, sum_gradients=summed)


def uneven(split: Split | None) -> Split | None:
    return None if split is None or split.even else split


@patch(f"{MAPPINGS}:scatter_to_tensor_model_parallel_region", reason=FEATURES)
@never_compiled
def scatter_features(call: Call, input_: Tensor, group: ProcessGroup | None) -> Tensor:
    return _split_features(call, functions.scatter, input_, peers(group))


@patch(f"{MAPPINGS}:reduce_scatter_last_dim_to_tensor_parallel_region", reason=FEATURES)
@never_compiled
def reduce_scatter_features(call: Call, input_: Tensor, group: ProcessGroup | None) -> Tensor:
    return _split_features(call, functions.reduce_scatter, input_, peers(group))


@patch(f"{MAPPINGS}:{GATHER_FEATURES}", reason=FEATURES)
@never_compiled
def gather_features(call: Call, input_: Tensor, group: ProcessGroup | None) -> Tensor:
    return _gather_features(call, input_, peers(group), sum_gradients=False)


@patch(f"{MAPPINGS}:all_gather_last_dim_from_tensor_parallel_region", reason=FEATURES)
@never_compiled
def all_gather_features(call: Call, input_: Tensor, group: ProcessGroup | None) -> Tensor:
    return _gather_features(call, input_, peers(group), sum_gradients=True)


@patch(
    f"megatron.core.tensor_parallel.layers:{GATHER_FEATURES}",
    only_here=True,
    reason="A column layer's output may be uneven, but only if this pass has had uneven features.",
)
@never_compiled
def gather_output(call: Call, input_: Tensor, group: ProcessGroup | None) -> Tensor:
    if (group := peers(group)) is None:
        return call()
    registry_of(group).record_gather(input_.size(-1))
    if not history.in_pass(group).has_uneven_features:
        return call()
    split = exchange_sizes(input_, -1, group)
    return call() if split.even else functions.gather(input_, split, group, dim=-1)


@patch(
    "megatron.core.tensor_parallel.layers:scatter_to_tensor_model_parallel_region",
    only_here=True,
    reason="A row layer's input follows that layer's own split, and not another's of its size.",
)
@never_compiled
def scatter_input(call: Call, input_: Tensor, group: ProcessGroup | None) -> Tensor:
    if (group := peers(group)) is None or input_.size(-1) % group.size() == 0:
        return call()
    return functions.scatter(input_, Split.balanced(input_.size(-1), group.size()), group, dim=-1)


@patch(
    f"{TRANSFORMER}.attention:all_gather_last_dim_from_tensor_parallel_region",
    only_here=True,
    releases=versions.RANKS_CAN_SHARE_A_GROUP,
    reason="Here it gathers stock's equal shards, which needs no size exchange.",
)
@never_compiled
def gather_equal_features(call: Call) -> Tensor:
    return call()


def _split_features(
    call: Call, collective: functions.Step, whole: Tensor, group: ProcessGroup | None
) -> Tensor:
    """Splits the last dimension as layers of that size do. A vocabulary's size means logits."""
    if group is None:
        return call()
    features = registry_of(group).of_whole(whole.size(-1), group.size())
    registry_of(group).record_scatter(features)
    if record_features(features.split, group).even:
        return call()
    shard = collective(whole, features.split, group, -1)
    return with_spare_columns(shard, features.widths[group.rank()])


def _gather_features(
    call: Call, local: Tensor, group: ProcessGroup | None, sum_gradients: bool
) -> Tensor:
    if group is None:
        return call()
    registry_of(group).record_gather(local.size(-1))
    if not history.in_process(group).has_uneven_features:
        return call()
    split = exchange_sizes(local, -1, group)
    if split.even:
        true_shards = registry_of(group).without_spare_columns(split.largest)
        if true_shards is None:
            return call()
        split, local = true_shards, local[..., : true_shards.sizes[group.rank()]]
    return functions.gather(local, split, group, dim=-1, sum_gradients=sum_gradients)
