"""Registers the `ShardSpec` of each parameter with its layer, and finds it again from a tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from weakref import ref

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module, Parameter

from mindspeed_tp.layers import state
from mindspeed_tp.layers.shard_spec import ShardSpec, strided
from mindspeed_tp.layout import Split

#: The module and the name of each parameter, under each of its `_keys`. An entry may be stale.
_index: dict[object, tuple[ref[Module], str]] = {}


def register(layer: Module, specs: Mapping[str, ShardSpec]) -> None:
    """Declares which of the layer's own parameters are split, and how. The others are whole.

    Megatron's attributes, such as `partition_dim`, are set from the specs.
    """
    state.state_of(layer).specs = dict(specs)
    for name, spec in specs.items():
        if not spec.is_stock and isinstance(parameter := getattr(layer, name, None), Parameter):
            stride = len(spec.sections) if len(set(spec.sections.values())) == 1 else 1
            vars(parameter).update(
                tensor_model_parallel=True, partition_dim=spec.dim, partition_stride=stride
            )


def register_stock(
    layer: Module, dims: Mapping[str, int], group: ProcessGroup, own_size: int, stride: int = 1
) -> None:
    """Registers stock's equal shards, of which each rank has `own_size` along `dims[name]`."""
    spec = strided(0, Split((own_size // stride,) * group.size()), stride)
    register(layer, {n: replace(spec, dim=d, group=group, is_stock=True) for n, d in dims.items()})


def specs_of(layer: object) -> dict[str, ShardSpec]:
    """Returns the specs of the layer's own split parameters, by name."""
    return _declared_by(layer) or {}


def weight_spec(layer: object) -> ShardSpec | None:
    """Returns the spec of the layer's weight, or of its first expert's."""
    return next(iter(specs_of(layer).values()), None)


def spec_of(tensor: Tensor) -> ShardSpec | None:
    """Returns the spec of a parameter, of its `.data` or of the optimizer's float32 copy of it."""
    owner = owner_of(tensor)
    return specs_of(owner[0]).get(owner[1]) if owner else None


def uneven_spec_of(tensor: Tensor | None) -> ShardSpec | None:
    """Returns the tensor's spec, if stock's code cannot handle that."""
    return None if tensor is None else unless_stock(spec_of(tensor))


def unless_stock(spec: ShardSpec | None) -> ShardSpec | None:
    """Returns `spec`, or None if stock's code can handle it: its own shards, or a whole tensor."""
    if spec is None or spec.is_stock:
        return None
    is_whole = spec.group.size() == 1 and list(spec.own) == sorted(
        spec.own, key=attrgetter("start")
    )
    return None if is_whole else spec


def owner_of(tensor: Tensor) -> tuple[Module, str] | None:
    """Returns the layer that has `tensor` as a parameter, and the parameter's name there."""
    found = _look_up(tensor)
    if not found:  # Its layer may be new, as when adapters are added one by one.
        _add_to_index(state.unindexed_layers)
        found = _look_up(tensor)
    if not found:  # It may have been replaced, or its data moved.
        _index.clear()
        _add_to_index(state.layers)
        found = _look_up(tensor)
    return found


def has_declared(layer: object) -> bool:
    """Whether the layer has registered its specs, so that a parameter without one is whole."""
    return _declared_by(layer) is not None


def _declared_by(layer: object) -> dict[str, ShardSpec] | None:
    found = getattr(layer, "__dict__", {}).get(state.ATTRIBUTE)
    return found.specs if found else None


def _add_to_index(layers: Iterable[Module]) -> None:
    roots = state.modules_among(layers)
    state.unindexed_layers.clear()
    visited: set[Module] = set()
    for _, module in (each for root in roots for each in root.named_modules(visited)):
        for name, parameter in module._parameters.items():
            # Where a plain module shares a parameter with a layer, only the layer knows its spec.
            if parameter is not None and (has_declared(module) or not _look_up(parameter)):
                _index.update(dict.fromkeys(_keys(parameter), (ref(module), name)))


def _look_up(tensor: Tensor) -> tuple[Module, str] | None:
    for key in filter(_index.__contains__, _keys(tensor)):
        layer, name = _index[key][0](), _index[key][1]
        parameter = layer._parameters.get(name) if layer is not None else None
        if layer is not None and parameter is not None and key in _keys(parameter):
            return layer, name
    return None


def _keys(tensor: Tensor) -> list[object]:
    """Returns a tensor's keys in the index: its id, the id of its float32 copy, and its memory."""
    keys: list[object] = [id(tensor)]
    if (main := getattr(tensor, "main_param", None)) is not None:
        keys.append(id(main))
    if type(tensor) in (Tensor, Parameter):  # A subclass, as for FP8, may have no memory itself.
        # An empty or offloaded tensor has no address, but shares its storage with its `.data`.
        place = tensor.data_ptr() or (tensor.untyped_storage()._cdata, tensor.storage_offset())
        keys.append((place, tensor.shape, tensor.stride()))
    return keys
