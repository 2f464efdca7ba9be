"""Megatron's region mappings. A call whose sizes divide goes to the original."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup, get_backend_config

from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp.collectives.sizes import exchange_sizes, uneven_features
from mindspeed_tp.layout import Split
from mindspeed_tp.layout.cuts import cuts
from mindspeed_tp.ops.logits import with_spare_columns
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice

MAPPINGS = "megatron.core.tensor_parallel.mappings"
ROWS = "It needs equally many rows on all ranks."
ON_RECORD = "Here it gathers the rows on record, which needs no size exchange."
GATHER_ROWS = "gather_from_sequence_parallel_region"
FEATURES = "It needs equally many features on all ranks."


def _mapping(name: str, reason: str, caller: str | None = None) -> Any:
    """Declares a patch from a function that returns the result, or None to leave it to stock.

    With `caller`, it serves only the calls from that module of Megatron's transformer.
    """
    module = MAPPINGS if caller is None else f"megatron.core.transformer.{caller}"

    def declare(uneven_path: Any) -> Any:
        @patch(f"{module}:{name}", reason=reason, only_here=caller is not None)
        def wrapper(original: Original, *args: Any, **kwargs: Any) -> Tensor:
            arguments = bind(original, *args, **kwargs).arguments
            group = choice.tp_group(arguments["group"])
            if group is not None and group.size() > 1:
                result = uneven_path(arguments["input_"], group, arguments)
                if result is not None:
                    return result
            return original(*args, **kwargs)

        return uneven_path

    return declare


@_mapping("scatter_to_sequence_parallel_region", ROWS)
def scatter_rows(whole: Tensor, group: ProcessGroup, _: dict) -> Tensor | None:
    split = sequence.split_of_whole(len(whole), group)
    return None if split.even else functions.scatter(whole, split, group)


@_mapping("reduce_scatter_to_sequence_parallel_region", ROWS)
def reduce_scatter_rows(whole: Tensor, group: ProcessGroup, arguments: dict) -> Tensor | None:
    if (sizes := arguments["input_split_sizes"]) is not None:
        split = Split(tuple(sizes))
        return None if _nccl_serves(whole, group) else functions.reduce_scatter(whole, split, group)
    split = sequence.split_to_return(len(whole), group)
    return None if split.even else functions.reduce_scatter(whole, split, group)


@_mapping(GATHER_ROWS, ROWS)
def gather_any_rows(local: Tensor, group: ProcessGroup, arguments: dict) -> Tensor | None:
    """A hook may gather other rows than the model's, and on some ranks just as many."""
    told = arguments["output_split_sizes"] is not None or sequence.length_is_given()
    if told or not sequence.rows_may_differ(group):
        return gather_rows(local, group, arguments)
    split, summed = sequence.exchanged_split(local, group), arguments["tensor_parallel_output_grad"]
    return None if split.even else functions.gather(local, split, group, sum_gradients=summed)


@_mapping(GATHER_ROWS, ON_RECORD, "moe.token_dispatcher")
@_mapping(GATHER_ROWS, ON_RECORD, "moe.shared_experts")
@_mapping(GATHER_ROWS, ON_RECORD, "multi_latent_attention")
def gather_rows(local: Tensor, group: ProcessGroup, arguments: dict) -> Tensor | None:
    if (sizes := arguments["output_split_sizes"]) is not None:
        split = None if _nccl_serves(local, group) else Split(tuple(sizes))
    else:
        split = sequence.uneven_split_of_local(local, group)
    summed = arguments["tensor_parallel_output_grad"]
    return None if split is None else functions.gather(local, split, group, sum_gradients=summed)


def _nccl_serves(tensor: Tensor, group: ProcessGroup) -> bool:
    """MoE passes its own sizes, as lists: gloo rejects unequal ones, and HCCL is slow on them."""
    return f"{tensor.device.type}:nccl" in get_backend_config(group)


@_mapping("scatter_to_tensor_model_parallel_region", FEATURES)
def scatter_features(whole: Tensor, group: ProcessGroup, _: dict) -> Tensor | None:
    return _cut_features(functions.scatter, whole, group)


@_mapping("reduce_scatter_last_dim_to_tensor_parallel_region", FEATURES)
def reduce_scatter_features(whole: Tensor, group: ProcessGroup, _: dict) -> Tensor | None:
    return _cut_features(functions.reduce_scatter, whole, group)


@_mapping("gather_from_tensor_model_parallel_region", FEATURES)
def gather_features(local: Tensor, group: ProcessGroup, _: dict) -> Tensor | None:
    return _gather_features(local, group, sum_gradients=False)


@_mapping("all_gather_last_dim_from_tensor_parallel_region", FEATURES)
def all_gather_features(local: Tensor, group: ProcessGroup, _: dict) -> Tensor | None:
    return _gather_features(local, group, sum_gradients=True)


@patch(
    "megatron.core.transformer.attention:all_gather_last_dim_from_tensor_parallel_region",
    only_here=True,
    reason="Here it gathers stock's equal shards, which needs no size exchange.",
)
def gather_equal_features(original: Original, *args: Any, **kwargs: Any) -> Tensor:
    return original(*args, **kwargs)


def _cut_features(cut_by: functions.Step, whole: Tensor, group: ProcessGroup) -> Tensor | None:
    """As the layers of that size are cut. With a vocabulary's size, they are taken for logits."""
    cut = cuts.of_whole(whole.size(-1), group.size())
    if uneven_features.note(cut.split, group).even:
        return None
    return with_spare_columns(cut_by(whole, cut.split, group, -1), cut.width(group.rank()))


def _gather_features(local: Tensor, group: ProcessGroup, sum_gradients: bool) -> Tensor | None:
    if group not in uneven_features:
        return None
    split = exchange_sizes(local, -1, group)
    if split.even:
        true_shards = cuts.without_padding(split.largest, split.ranks - 1, split.ranks)
        if true_shards is None:
            return None
        split, local = true_shards, local[..., : true_shards.sizes[group.rank()]]
    return functions.gather(local, split, group, dim=-1, sum_gradients=sum_gradients)
