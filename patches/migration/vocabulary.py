"""Reshards the vocabulary in per-rank state of layout version 1, which split it differently.

A program's own files have no layout record, so the split is inferred from the shards' sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.nn import Module, Parameter

from mindspeed_tp.layers.shard_spec import rows
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp.layout import Split, version_1
from mindspeed_tp_patches.migration import names
from mindspeed_tp_patches.migration.names import Reshard
from mindspeed_tp_patches.policy.model_state import existing_state


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The parameters of one model that version 1 may have split differently."""

    parameters: dict[str, Parameter]
    group: ProcessGroup
    split: Split
    #: The splits that version 1 could have made. The current one may be among them.
    old_splits: tuple[Split, ...]

    @classmethod
    def of(cls, model: Module) -> Vocabulary | None:
        """Returns None if this stage has no such parameter, or if version 1 had the same split."""
        state = existing_state(model)
        if state is None or state.vocabulary is None or state.vocabulary.split.even:
            return None
        split, decision = state.vocabulary.split, state.decision
        old_splits = version_1.vocabulary_splits(split, decision.layout if decision else None)
        inner = {part for layer in names.layers_of(model) for part in layer.modules()}
        # A projection of MTP or MLA that is as wide as the vocabulary had the same split.
        layers: dict[str, Any] = {
            path: layer
            for path, layer in model.named_modules()
            if isinstance(layer, ShardedLayer) and (layer not in inner or "_down_proj" in path)
            if layer.shard_spec.ranges == rows(split).ranges and layer.shard_spec.dim == 0
        }
        parameters = {
            name: parameter
            for path, layer in layers.items()
            for name, parameter in layer.named_parameters(path, recurse=False)
        }
        if not parameters or set(old_splits) <= {split}:
            return None
        return cls(parameters, next(iter(layers.values())).shard_spec.group, split, old_splits)

    def shards(self, stored: Split) -> dict[Parameter, Reshard]:
        """Returns a `Reshard` for each parameter, from the split `stored` to the current one."""
        reshard = Reshard(*(replace(rows(each), group=self.group) for each in (stored, self.split)))
        return {} if stored == self.split else dict.fromkeys(self.parameters.values(), reshard)

    def shards_for_rows(self, size: int) -> dict[Parameter, Reshard]:
        """Like `shards`, but infers the stored split from this rank's stored number of rows.

        If some rank has equally many rows in both versions, it cannot tell them apart. Only then
        does the group communicate about shards of the current size.
        """
        others, rank = [each for each in self.old_splits if each != self.split], self.group.rank()
        pairs = (pair for each in others for pair in zip(each.sizes, self.split.sizes, strict=True))
        in_doubt = [*others, self.split] if any(old == new for old, new in pairs) else others
        if all(each.sizes[rank] != size for each in in_doubt):
            return {}
        found = self.fitting_all_ranks(others, lambda split: split.sizes[rank] == size)
        return self.shards(found[0]) if found else {}

    def fitting_all_ranks(
        self, splits: Sequence[Split], fits: Callable[[Split], bool]
    ) -> list[Split]:
        """Returns the splits for which `fits` holds on every rank. All ranks must call it."""
        votes = torch.tensor(list(map(fits, splits)), dtype=torch.int32).cuda()
        dist.all_reduce(votes, dist.ReduceOp.MIN, self.group)
        return [split for split, vote in zip(splits, votes.tolist(), strict=True) if vote]


def reshard_weights(model: Module, state: dict, prefix: str) -> None:
    """Moves the vocabulary's rows in `state` between the ranks, if version 1 has split them."""
    if (vocabulary := Vocabulary.of(model)) is None:
        return
    for name, parameter in vocabulary.parameters.items():
        stored = state.get(prefix + name)
        if stored is not None and (moves := vocabulary.shards_for_rows(len(stored))):
            state[prefix + name] = moves[parameter].move(stored)
