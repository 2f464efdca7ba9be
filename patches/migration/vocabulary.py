"""Per-rank files whose vocabulary is cut otherwise: its rows move to their new ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.nn import Module, Parameter

from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp.layout.record import OtherCut
from mindspeed_tp_patches.migration.names import Shards
from mindspeed_tp_patches.migration.optimizers import Order, order_of

_LAYERS = ("word_embeddings", "output_layer")


@contextmanager
def cut_anew(chunks: list[Module], optimizer: Any, other: OtherCut) -> Iterator[None]:
    """For the span of one load."""
    saved, moves = other.layout.vocabulary, dict[Parameter, Shards]()
    with ExitStack() as stack:
        for name, layer in (pair for chunk in chunks for pair in chunk.named_modules()):
            is_vocabulary = isinstance(layer, ShardedLayer) and set(_LAYERS) & set(name.split("."))
            if saved and is_vocabulary and layer.partition.split.total == saved.total:
                shards = Shards(saved, layer.shard_group, kept=layer.rows[0])
                moves |= dict.fromkeys(layer.parameters(recurse=False), shards)
                if other.has_weights:
                    hook = layer.register_load_state_dict_pre_hook(partial(_move, shards))
                    stack.callback(hook.remove)
        for part in getattr(optimizer, "chained_optimizers", [optimizer] if optimizer else []):
            order = part.tp_order = order_of(part) or Order(chunks, [])
            order.moves = moves
            stack.callback(setattr, order, "moves", {})
        yield


def _move(shards: Shards, layer: Module, state: dict, prefix: str, *_: object) -> None:
    for name, _parameter in layer.named_parameters(recurse=False):
        if prefix + name in state:
            state[prefix + name] = shards.gather(state[prefix + name])
