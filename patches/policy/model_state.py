"""`ModelState`, the one attribute that the plugin adds to a whole model."""

from __future__ import annotations

from dataclasses import dataclass

from torch.nn import Module

from mindspeed_tp.layers.state import ATTRIBUTE, LayerState, state_of
from mindspeed_tp.layout.split_registry import FeatureSplit


@dataclass
class LoadedWeights:
    """The origin of the weights in a model with TE's spec. It tells the optimizer state's order."""

    #: Whether release 0.1.0 built this model in the local spec's shape, and not from TE's layers.
    was_local_in_first_release: bool
    #: Whether the weights that were loaded last came from TE's own layers.
    from_te: bool
    #: Whether they had the local spec's names. None if there were none, or if they came from a
    #: distributed checkpoint, which has TE's names whichever spec saved it.
    had_local_names: bool | None


@dataclass(eq=False)
class ModelState(LayerState):
    #: Whether it is a GPT, BERT or T5, whose patched constructor has chosen its layers.
    has_decided: bool = False
    #: Whether it has the hooks that enter and leave its forward context.
    has_hooks: bool = False
    vocabulary: FeatureSplit | None = None
    #: The vocabulary size that a framework's patch passes to the constructor instead.
    requested_vocabulary: int | None = None
    #: None unless the model has the parameters of TE's spec.
    loaded_weights: LoadedWeights | None = None
    #: The length of every microbatch, while a pipeline schedule with a fixed one runs this model.
    scheduled_length: int | None = None
    #: Checks that have passed, so that later forward passes skip them.
    ranks_agree: bool = False
    has_compared_rows: bool = False


def model_state(model: Module) -> ModelState:
    """Returns the model's state, which the first call creates."""
    state = state_of(model)
    if not isinstance(state, ModelState):
        state = vars(model)[ATTRIBUTE] = ModelState(**vars(state))
    return state


def existing_state(module: Module) -> ModelState | None:
    """Returns the module's `ModelState` without creating one, or None if it has none."""
    state = vars(module).get(ATTRIBUTE)
    return state if isinstance(state, ModelState) else None


def model_states_in(*roots: Module) -> list[ModelState]:
    parts = (part for root in roots for part in root.modules())
    return [state for part in parts if (state := existing_state(part))]
