"""`LayerState`, the one attribute that the plugin adds to a layer of Megatron's."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from mindspeed_tp.collectives.forward_context import ForwardContext
from mindspeed_tp.layers.shard_spec import ShardSpec
from mindspeed_tp.layout import Split
from mindspeed_tp.layout.decision import Unaligned

ATTRIBUTE = "tp_state"

#: All objects that have a state, and those that `parameters.py` has not indexed yet.
layers: WeakKeyDictionary[Any, None] = WeakKeyDictionary()  # ordered alike on all ranks
unindexed_layers: WeakSet[Any] = WeakSet()


@dataclass(eq=False)
class LayerState:
    """What the plugin knows of one layer. Most fields concern one kind of layer only."""

    layer: ref[Any]
    #: The spec of each parameter that is split. None if the layer has not declared its parameters.
    #: They are kept here and not on the parameters, which users save and replace.
    specs: dict[str, ShardSpec] | None = None
    #: The decision that gave the layer uneven shards. None for stock's layers.
    decision: Unaligned | None = None
    #: Set while a user's patch of the constructor runs. The adaptor's patch inside it calls this.
    construct: Callable[..., None] | None = None
    #: A mixer that orders its rows in its own way: moves a spec from Megatron's order to that.
    reorder: Callable[[ShardSpec], ShardSpec] | None = None
    #: An output layer: the width of its logits, if they are padded with spare columns.
    logits_width: int | None = None
    #: Attention in head groups: the split of each linear whose output is gathered, and the hooks.
    gathered_linears: dict[str, Split] = field(default_factory=dict)
    gather_hooks: list[RemovableHandle] = field(default_factory=list)
    #: A transformer block: whether it has unaligned layers. None until the block has its hooks.
    has_unaligned_layers: bool | None = None
    belongs_to_model: bool = False
    #: A block or a model: whether it has been validated for an uneven sequence.
    has_validated_uneven_sequence: bool = False
    #: A mixture of experts: whether only some ranks train their experts. None until checked.
    only_some_ranks_train: bool | None = None
    #: The allgather dispatcher: how the tokens that it last gathered were split, if unevenly.
    token_split: Split | None = None
    #: A layer with CUDA graphs of uneven shards, and its experts: the context of the capture.
    captured: ForwardContext | None = None

    def __post_init__(self) -> None:
        layers[self.layer()] = None
        unindexed_layers.add(self.layer())

    def __deepcopy__(self, memo: dict[int, Any]) -> LayerState:
        if (copied := memo.get(id(self.layer()))) is None:
            return self
        fields: dict[str, Any] = deepcopy(vars(self), memo) | {"layer": ref(copied)}
        return replace(self, **fields)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(None), ()  # A process group means nothing to another process.


def state_of(layer: object) -> LayerState:
    """Returns the layer's state, which the first call creates."""
    if (state := vars(layer).get(ATTRIBUTE)) is None:
        state = vars(layer)[ATTRIBUTE] = LayerState(ref(layer))
    return state


def modules_among(found: Iterable[Any]) -> list[Module]:
    """Leaves out a model that was refused before `Module.__init__`, and may still be alive."""
    return [layer for layer in list(found) if hasattr(layer, "_modules")]


def decision_of(layer: object) -> Unaligned | None:
    """Returns the decision that is stored on this model or layer, or None for stock's layers."""
    state = vars(layer).get(ATTRIBUTE)
    return state.decision if state else None
