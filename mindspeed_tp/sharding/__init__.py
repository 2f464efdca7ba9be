"""Public helpers to load, export or adapt a model's weights, however they are split."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers import parameters, quantized
from mindspeed_tp.layers.initialization import InitMethod
from mindspeed_tp.layers.like_te.linear import ReplicatedLinear
from mindspeed_tp.layers.shard_spec import ShardSpec
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.sharding import factors

__all__ = ["dim", "gather", "linear_like", "rows", "shard"]


def dim(parameter: Tensor) -> int | None:
    """Returns the dimension that is split, or None if every rank has the parameter whole."""
    spec = _spec(parameter)
    return spec.dim if spec else None


def rows(parameter: Tensor) -> tuple[range, ...]:
    """Returns the ranges of the whole tensor, along `dim`, that form this rank's shard."""
    if spec := _spec(parameter):
        return spec.own
    return tuple(map(range, parameter.shape[:1]))


def shard(parameter: Tensor, whole: Tensor) -> Tensor:
    """Returns this rank's part of `whole`, which has the parameter's shape at TP=1."""
    spec = _spec(parameter)
    _require_shape(whole, spec.whole_shape(parameter) if spec else parameter.shape, "whole")
    return spec.shard(whole) if spec else whole


def gather(parameter: Tensor, values: Tensor | None = None) -> Tensor:
    """Returns a copy of the whole tensor. All ranks of the parameter's TP group must call it.

    `values`, such as the gradient, has the shard's shape and is gathered instead of the parameter.
    """
    spec, own = _spec(parameter), parameter if values is None else values
    _require_shape(own, parameter.shape, "values")
    return spec.gather(own) if spec else quantized.plain(own).detach().clone()


def linear_like(
    base: Any,
    *,
    input_size: int | None = None,
    output_size: int | None = None,
    init_method: InitMethod | None = None,
    bias: bool = False,
    shared: bool = False,
) -> Module:
    """Builds a linear with the shards and the communication of `base`, but with no norm.

    Only the size that `base` does not split may differ. If `base` is a grouped linear, so is the
    result, unless one linear is to be `shared` by all experts.
    """
    weight: Any = getattr(base, "weight0", getattr(base, "weight", None))
    spec = parameters.weight_spec(base)
    is_linear = hasattr(base, "config") and not hasattr(base, "num_embeddings")
    if not is_linear or not (spec or isinstance(weight, Parameter)):
        raise TypeError(f"linear_like needs a linear of Megatron's, not a {type(base).__name__}.")
    shape = list(weight.shape) if weight is not None else [0, base.input_size]  # a tied output
    sizes = [output_size, input_size]
    if any(size is not None and size < 1 for size in sizes):
        raise ValueError(f"Sizes must be above 0, but are {input_size} and {output_size}.")
    init_method = init_method or base.config.init_method
    if spec is None:
        _spec(weight)  # This raises if the weight is split in an unknown way.
        config = config_with(base.config, perform_initialization=True)
        options = {"config": config, "init_method": init_method, "bias": bias}
        sizes = [input_size or shape[1], output_size or shape[0]]
        return ReplicatedLinear(*sizes, parallel_mode="duplicated", **options)  # type: ignore[arg-type]
    if sizes[spec.dim] not in (None, total := spec.split.total):
        raise ValueError(
            f"{type(base).__name__} splits its {('output', 'input')[spec.dim]}_size of {total}, "
            f"so that cannot become {sizes[spec.dim]}. Change only the other size."
        )
    features = sizes[1 - spec.dim] or shape[1 - spec.dim]
    return factors.split_like(base, spec, features, init_method, bias, shared)


def _spec(parameter: Tensor) -> ShardSpec | None:
    """Returns the parameter's spec, or None if it is whole. It raises where that is not known."""
    if owner := parameters.owner_of(parameter):
        layer, name = owner
        if parameter.shape != (shape := getattr(layer, name).shape):
            raise ValueError(
                f"This tensor of shape {tuple(parameter.shape)} is the distributed optimizer's "
                f"slice of a parameter of shape {tuple(shape)}. Pass that parameter."
            )
        if parameters.has_declared(layer):
            return parameters.specs_of(layer).get(name)
        parameter = getattr(layer, name)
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
