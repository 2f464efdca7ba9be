"""A model's vocabulary, as code outside the model reads it."""

from __future__ import annotations

import operator
from functools import cache, partial

import torch
from megatron.core.models.common.language_module.language_module import LanguageModule
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves

from mindspeed_tp import environment
from mindspeed_tp.collectives import forward_pass
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import ModelLayout, Split
from mindspeed_tp.layout.cuts import Cut, Use, cuts
from mindspeed_tp.ops.logits import with_spare_columns
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.policy import modules

UTILITY = "megatron.core.tensor_parallel.utils:VocabUtility"
REASON = "It starts a rank's vocabulary at rank x its own width."


def publish(model: LanguageModule, layout: ModelLayout | None) -> None:
    """Puts a new model's cut on record, and sees to logits that are not equally wide."""
    group = modules.tp_group_of(model.pg_collection)
    if group is None:
        return
    split = (layout and layout.vocabulary) or Split.balanced(model.vocab_size, group.size())
    padded = environment.even_logits() and not split.even
    model.vocabulary_cut = Cut(split, Use.PADDED_VOCABULARY if padded else Use.VOCABULARY)
    cuts.note(model, *model.vocabulary_cut)
    if model.post_process and padded:
        model.output_layer.register_forward_hook(partial(_pad, split))
        model.output_layer.has_spare_columns = True
    elif model.post_process and not split.even and _speaks_for_the_job(model, group):
        model.register_forward_hook(partial(_watch_for_logits, split))


def _pad(
    split: Split, layer: object, inputs: object, outputs: tuple[Tensor, object]
) -> tuple[Tensor, object]:
    logits, bias = outputs
    gathered = logits.size(-1) == split.total
    return logits if gathered else with_spare_columns(logits, split.largest), bias


def _speaks_for_the_job(model: LanguageModule, group: ProcessGroup) -> bool:
    """The job's first rank may be on another pipeline stage."""
    replicas = getattr(model.pg_collection, "dp_cp", None)
    return group.rank() == 0 and (replicas is None or replicas.rank() == 0)


def _watch_for_logits(split: Split, model: object, inputs: object, outputs: object) -> None:
    for each in tree_leaves(outputs):
        if isinstance(each, Tensor) and each.dim() == 3 and each.size(-1) == split.sizes[0]:
            warn_of_unequal_logits(split)


@cache
def warn_of_unequal_logits(split: Split) -> None:
    environment.logger.warning(
        f"mindspeed-tp: this model returns logits of the widths {split.sizes} on its ranks. Code "
        "that takes a shard's first token as rank x width reads other tokens' logits. Set "
        f"{environment.EVEN_LOGITS}=1 to make them equally wide."
    )


@patch(f"{UTILITY}.vocab_range_from_per_partition_vocab_size", reason=REASON)
def range_of_width(
    call: Call, per_partition_vocab_size: int, rank: int, world_size: int
) -> tuple[int, int]:
    start = _first_token(operator.index(per_partition_vocab_size), rank, world_size)
    return start, start + per_partition_vocab_size


@patch(f"{UTILITY}.vocab_range_from_global_vocab_size", reason="It needs a size that divides.")
def range_of_size(
    call: Call, global_vocab_size: int, rank: int, world_size: int
) -> tuple[int, int]:
    return _tokens(operator.index(global_vocab_size), rank, world_size)


@torch.compiler.assume_constant_result
def _first_token(width: int, rank: int, ranks: int) -> int:
    if forward_pass.current().targets_are_moved:
        return rank * width
    return cuts.first_token(width, rank, ranks)


@torch.compiler.assume_constant_result
def _tokens(size: int, rank: int, ranks: int) -> tuple[int, int]:
    split = cuts.of_vocabulary(size, ranks) if size % ranks else Split.balanced(size, ranks)
    if split is None:
        raise UnsupportedError(
            f"A vocabulary of {size} does not divide by {ranks}, so its cut depends on the model, "
            "and this process has none with that vocabulary. Build it first."
        )
    return split.starts[rank], split.starts[rank] + split.sizes[rank]
