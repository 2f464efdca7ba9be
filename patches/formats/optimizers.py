"""Marks and detects the parameter order and the split of an optimizer's per-rank state.

That state names no parameter. State in the order of TE's spec has `ORDER_KEY` in its parameter
groups, unless stock saved it with TE. State for a vocabulary that does not divide has
`VERSION_KEY` there, unless it is of layout version 1.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer import MegatronOptimizer
from torch.nn import Module, Parameter

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers.state import ATTRIBUTE
from mindspeed_tp.layout.planner import LAYOUT_VERSION
from mindspeed_tp.layout.record import ORDER_KEY, VERSION_KEY
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.policy.model_state import LoadedWeights, model_states_in

if TYPE_CHECKING:
    from mindspeed_tp_patches.migration.optimizers import StoredOrder

#: In a state that was read from a distributed checkpoint: `BY_NAME`, or else whether the state is
#: in the local spec's order.
SAVED_ORDER_KEY = "mindspeed_tp_is_former"
BY_NAME = "by name"
_FORMATS_BY_NAME = ("fully_reshardable", "fully_sharded_model_space")


@dataclass
class OptimizerState:
    """The one attribute that the plugin adds to an optimizer of Megatron's."""

    chunks: list[Module]
    parameters: Collection[Parameter]
    #: The order of the state that was loaded last, or None if it is current. A distributed
    #: optimizer's buffers are loaded later, by another call.
    stored_order: StoredOrder | None = None

    @property
    def loaded_weights(self) -> list[LoadedWeights]:
        """The origin of the weights, for each of the optimizer's models that has TE's spec."""
        return [w for state in model_states_in(*self.chunks) if (w := state.loaded_weights)]

    @property
    def has_uneven_vocabulary(self) -> bool:
        vocabularies = (state.vocabulary for state in model_states_in(*self.chunks))
        return any(each and not each.split.even for each in vocabularies)

    def order_of(self, groups: list[dict], is_local_order: bool) -> StoredOrder | None:
        """Returns the stored order and split of the state with `groups`, or None if current."""
        lacks_version = self.has_uneven_vocabulary and not has_key(groups, VERSION_KEY)
        if not (is_local_order or lacks_version):
            return None
        from mindspeed_tp_patches.migration.optimizers import StoredOrder

        order = StoredOrder.of(self.chunks, self.parameters, is_local_order, lacks_version)
        return order if order.is_local_order or order.vocabularies else None

    def require_te_shape_for(self, groups: list[dict]) -> None:
        if any(group.get(ORDER_KEY) for group in groups) and not self.loaded_weights:
            raise UnsupportedError(
                "This optimizer state is per rank, and in the order of TE's spec, but the model "
                "has another spec. Resume with TE's, and save as torch_dist with "
                "--dist-ckpt-optim-fully-reshardable; or load the weights alone (--no-load-optim)."
            )


def optimizer_state(optimizer: object) -> OptimizerState | None:
    return vars(optimizer).get(ATTRIBUTE)


def has_key(groups: list[dict], key: str) -> bool:
    return any(key in group for group in groups)


@patch(
    "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups",
    reason="Its state does not say in which order the parameters were, nor how they were split.",
)
def build_optimizer(
    call: Call, model_chunks: list[Module], param_groups: list[dict]
) -> MegatronOptimizer:
    parameters = {each for group in param_groups or () for each in group["params"]}
    optimizer = call()
    if isinstance(optimizer, MegatronOptimizer) and optimizer.optimizer is not None:
        state = OptimizerState(list(model_chunks), parameters)
        vars(optimizer)[ATTRIBUTE] = vars(optimizer.optimizer)[ATTRIBUTE] = state
        mark(optimizer)
    return optimizer


def mark(optimizer: MegatronOptimizer) -> None:
    """Writes the format keys into the parameter groups. A load replaces those, so call it again."""
    if (state := optimizer_state(optimizer)) is None:
        return
    has_te_order, has_uneven_vocabulary = bool(state.loaded_weights), state.has_uneven_vocabulary
    for group in optimizer.optimizer.param_groups:
        group.pop(ORDER_KEY, None), group.pop(VERSION_KEY, None)
        if has_te_order:
            group[ORDER_KEY] = True
        if has_uneven_vocabulary:
            group[VERSION_KEY] = LAYOUT_VERSION


def read_order(
    optimizer: MegatronOptimizer, groups: list[dict], loaded: dict
) -> StoredOrder | None:
    """Returns the order and split of the state about to be loaded, or None if they are current.

    `loaded` is the dict that has `SAVED_ORDER_KEY`, if the state is from a distributed checkpoint.
    """
    if (state := optimizer_state(optimizer)) is None:
        return None
    state.stored_order, answer = None, loaded.get(SAVED_ORDER_KEY)
    if answer == BY_NAME or loaded.get("param_state_sharding_type") in _FORMATS_BY_NAME:
        return None
    state.require_te_shape_for(groups)
    if not isinstance(answer, bool):
        is_from_te = all(each.from_te for each in state.loaded_weights)
        answer = not (has_key(groups, ORDER_KEY) or is_from_te)
    state.stored_order = state.order_of(groups, answer)
    return state.stored_order


@patch(
    "megatron.core.dist_checkpointing.optimizer:optim_state_to_sharding_state",
    reason="State that is stored by name needs no reordering.",
)
def by_name(call: Call, optim_state_dict: dict) -> None:
    call()
    optim_state_dict[SAVED_ORDER_KEY] = LocalNonpersistentObject(BY_NAME)


def request_order(optimizer: DistributedOptimizer, entries: dict[str, Any]) -> None:
    """Adds a placeholder to a sharded state dict, which `resolve_orders` fills in on loading."""
    state = optimizer_state(optimizer)
    is_by_name = entries["param_state_sharding_type"] in _FORMATS_BY_NAME
    if state and (state.loaded_weights or state.has_uneven_vocabulary) and not is_by_name:
        entries[SAVED_ORDER_KEY] = LocalNonpersistentObject(optimizer)


def resolve_orders(
    entries: object, stored: Mapping[str, Any], read: Callable[[str], Any], is_ours: bool
) -> None:
    """Replaces each placeholder of `request_order` with the checkpoint's order, in place.

    Args:
        stored: The checkpoint's metadata, by key.
        read: Reads the object that is stored under a key.
        is_ours: Whether the unaligned layers saved the checkpoint.
    """
    if isinstance(entries, (dict, list)):
        for part in entries.values() if isinstance(entries, dict) else entries:
            resolve_orders(part, stored, read, is_ours)
    if not isinstance(entries, dict) or SAVED_ORDER_KEY not in entries:
        return
    optimizer = entries[SAVED_ORDER_KEY].unwrap()
    if isinstance(optimizer, str) or entries["optimizer"].unique_key not in stored:
        return
    state: OptimizerState = vars(optimizer)[ATTRIBUTE]
    groups = read(entries["optimizer"].unique_key)["param_groups"]
    is_local_order = is_in_local_order(optimizer, groups, stored, read, is_ours)
    entries[SAVED_ORDER_KEY] = LocalNonpersistentObject(is_local_order)
    is_in_buckets = entries["param_state_sharding_type"] == "dp_reshardable"
    if is_in_buckets and state.order_of(groups, is_local_order):
        from mindspeed_tp_patches.migration.flat_buffers import whole_buckets

        prefix = entries["optimizer"].key.removesuffix("optimizer")
        entries["param_state"] = whole_buckets(optimizer, prefix, stored)


def is_in_local_order(
    optimizer: DistributedOptimizer,
    groups: list[dict],
    stored: Mapping[str, Any],
    read: Callable[[str], Any],
    is_ours: bool,
) -> bool:
    """Whether the state with `groups` is in the local spec's order, while the model has TE's."""
    state = optimizer_state(optimizer)
    if not (state and state.loaded_weights) or has_key(groups, ORDER_KEY):
        return False
    was_local = any(each.was_local_in_first_release for each in state.loaded_weights)
    return is_ours or (was_local and not _is_from_te(stored, read))


def as_stored(chunk: Module, is_local_order: bool) -> list[Parameter]:
    """Returns a model chunk's parameters in the order of the job that saved them."""
    if not is_local_order:
        return list(chunk.parameters())
    from mindspeed_tp_patches.migration.optimizers import StoredOrder

    return StoredOrder([chunk], True, []).in_local_order(list(chunk.parameters()))


def _is_from_te(stored: Mapping[str, Any], read: Callable[[str], Any]) -> bool:
    """Whether TE's layers saved the checkpoint. Local ones store None as their extra state."""
    key = next((key for key in stored if ".linear_proj._extra_state/" in key), None)
    return key is not None and read(key) is not None
