"""For code that loads, exports or adapts a model's weights, whatever their shards are."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers import holdings
from mindspeed_tp.layers.holdings import Holding
from mindspeed_tp.layers.like_te.linear import ReplicatedLinear
from mindspeed_tp.layers.sharded import InitMethod, config_with
from mindspeed_tp.sharding import factors

__all__ = ["dim", "gather", "linear_like", "rows", "shard"]


def dim(parameter: Tensor) -> int | None:
    """The dimension that is split, or None if every rank has the parameter whole."""
    holding = _holding(parameter)
    return holding.dim if holding else None


def rows(parameter: Tensor) -> tuple[range, ...]:
    """The ranges of the whole tensor, along `dim`, that this rank's shard strings together."""
    if holding := _holding(parameter):
        return holding.rows
    return tuple(map(range, parameter.shape[:1]))


def shard(parameter: Tensor, whole: Tensor) -> Tensor:
    """This rank's part of `whole`, which has the parameter's shape on one rank."""
    holding = _holding(parameter)
    _require_shape(whole, holding.whole_shape(parameter) if holding else parameter.shape, "whole")
    return holding.shard(whole) if holding else whole


def gather(parameter: Tensor, values: Tensor | None = None) -> Tensor:
    """The one-rank tensor, as a copy. All ranks of the parameter's TP group must call it.

    `values`, such as the gradient, has the shard's shape and is gathered in its place.
    """
    holding, own = _holding(parameter), parameter if values is None else values
    _require_shape(own, parameter.shape, "values")
    return holding.gather(own) if holding else own.detach().clone()


def linear_like(
    base: Any,
    *,
    input_size: int | None = None,
    output_size: int | None = None,
    init_method: InitMethod | None = None,
    bias: bool = False,
    shared: bool = False,
) -> Module:
    """A linear with the shards and the communication of `base`, but with no norm.

    Only a size that `base` does not split may differ. For grouped experts it is grouped too,
    unless it is to be `shared` by them.
    """
    weight: Any = getattr(base, "weight0", getattr(base, "weight", None))
    holding = holdings.of_weight(base)
    is_linear = hasattr(base, "config") and not hasattr(base, "num_embeddings")
    if not is_linear or not (holding or isinstance(weight, Parameter)):
        raise TypeError(f"linear_like needs a linear of Megatron's, not a {type(base).__name__}.")
    shape = list(weight.shape) if weight is not None else [0, base.input_size]  # a tied output
    sizes = [output_size, input_size]
    if any(size is not None and size < 1 for size in sizes):
        raise ValueError(f"Sizes must be above 0, but are {input_size} and {output_size}.")
    init_method = init_method or base.config.init_method
    if holding is None:
        _holding(weight)  # It refuses a split that is not known.
        config = config_with(base.config, perform_initialization=True)
        options = {"config": config, "init_method": init_method, "bias": bias}
        sizes = [input_size or shape[1], output_size or shape[0]]
        return ReplicatedLinear(*sizes, parallel_mode="duplicated", **options)  # type: ignore[arg-type]
    if sizes[holding.dim] not in (None, total := holding.partition.split.total):
        raise ValueError(
            f"{type(base).__name__} splits its {('output', 'input')[holding.dim]}_size of {total}, "
            f"so that cannot become {sizes[holding.dim]}. Change only the other size."
        )
    features = sizes[1 - holding.dim] or shape[1 - holding.dim]
    return factors.split_like(base, holding, features, init_method, bias, shared)


def _holding(parameter: Tensor) -> Holding | None:
    if owner := holdings.owner_of(parameter):
        return holdings.of_layer(owner[0]).get(owner[1])
    if not isinstance(parameter, Parameter):
        raise TypeError(
            f"This {type(parameter).__name__} is no parameter, so its shards are not known. Pass "
            "the model's own, as from named_parameters()."
        )
    if getattr(parameter, "tensor_model_parallel", False):
        raise UnsupportedError(
            f"This parameter of shape {tuple(parameter.shape)} is marked as split, but no layer of "
            "a known kind has it. Import mindspeed_tp.megatron_adaptor before the model is built."
        )
    return None


def _require_shape(tensor: Tensor, shape: tuple[int, ...], name: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {tuple(shape)}, not {tuple(tensor.shape)}.")
