"""Megatron's region mappings. A call whose sizes divide goes to the original."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup, get_backend_config

from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp.collectives.sizes import exchange_sizes, noted_split, uneven_features
from mindspeed_tp.layout import Split

from . import choice
from .registry import Original, bind, patch

MAPPINGS = "megatron.core.tensor_parallel.mappings"
ROWS = "It needs equally many rows on all ranks."
FEATURES = "It needs equally many features on all ranks."


def _mapping(name: str, reason: str) -> Any:
    """Declares a patch from a function that returns the result, or None to leave it to stock."""

    def declare(uneven_path: Any) -> Any:
        @patch(f"{MAPPINGS}:{name}", reason=reason)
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


@_mapping("gather_from_sequence_parallel_region", ROWS)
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
    split = _features_of_whole(whole, group)
    return None if split.even else functions.scatter(whole, split, group, dim=-1)


@_mapping("reduce_scatter_last_dim_to_tensor_parallel_region", FEATURES)
def reduce_scatter_features(whole: Tensor, group: ProcessGroup, _: dict) -> Tensor | None:
    split = _features_of_whole(whole, group)
    return None if split.even else functions.reduce_scatter(whole, split, group, dim=-1)


@_mapping("gather_from_tensor_model_parallel_region", FEATURES)
def gather_features(local: Tensor, group: ProcessGroup, _: dict) -> Tensor | None:
    return _gather_features(local, group, sum_gradients=False)


@_mapping("all_gather_last_dim_from_tensor_parallel_region", FEATURES)
def all_gather_features(local: Tensor, group: ProcessGroup, _: dict) -> Tensor | None:
    return _gather_features(local, group, sum_gradients=True)


def _features_of_whole(whole: Tensor, group: ProcessGroup) -> Split:
    return uneven_features.note(Split.balanced(whole.size(-1), group.size()), group)


def _gather_features(local: Tensor, group: ProcessGroup, sum_gradients: bool) -> Tensor | None:
    if group not in uneven_features or choice.features_are_even.get():
        return None
    split = noted_split(local, -1) or exchange_sizes(local, -1, group)
    if split.even:
        return None
    return functions.gather(local, split, group, dim=-1, sum_gradients=sum_gradients)
