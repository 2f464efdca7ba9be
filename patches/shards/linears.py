"""Megatron's linear and embedding classes, where code names them instead of going by a spec."""

from __future__ import annotations

from functools import partial
from typing import Any

from megatron.core.tensor_parallel import layers
from torch import Tensor

from mindspeed_tp import environment
from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp.layers.embedding import UnalignedVocabParallelEmbedding
from mindspeed_tp.layers.linear import (
    UnalignedColumnParallelLinear,
    UnalignedRowParallelLinear,
    product_is_patched,
)
from mindspeed_tp.layers.sharded import ShardedLayer, config_with
from mindspeed_tp.layout import Partition, Split, refusals
from mindspeed_tp.layout.cuts import Use, cuts
from mindspeed_tp.ops.products import column_product
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice
from mindspeed_tp_patches.stand_ins import te_specs

LAYERS = "megatron.core.tensor_parallel.layers"
DIVIDES = "It needs a size that divides."

# For each stock class: its unaligned subclass, and the argument that holds the size to split.
_COUNTERPARTS: dict[type, tuple[Any, str]] = {
    layers.ColumnParallelLinear: (UnalignedColumnParallelLinear, "output_size"),
    layers.RowParallelLinear: (UnalignedRowParallelLinear, "input_size"),
    layers.VocabParallelEmbedding: (UnalignedVocabParallelEmbedding, "num_embeddings"),
}


@patch(f"{LAYERS}:VocabParallelEmbedding.__init__", reason=DIVIDES)
@patch(f"{LAYERS}:RowParallelLinear.__init__", reason=DIVIDES)
@patch(f"{LAYERS}:ColumnParallelLinear.__init__", reason=DIVIDES)
def build(original: Original, module: Any, *args: Any, **kwargs: Any) -> None:
    """Turns the instance into the unaligned subclass where that is due."""
    if "requested_partition" in vars(module):
        partition = vars(module).pop("requested_partition")
        return module.construct(partial(original, module), *args, partition=partition, **kwargs)
    if isinstance(module, ShardedLayer):
        return original(module, *args, **kwargs)
    stock = next(cls for cls in _COUNTERPARTS if isinstance(module, cls))
    unaligned, size_argument = _COUNTERPARTS[stock]
    arguments = bind(original, module, *args, **kwargs).arguments
    group = choice.tp_group(arguments["tp_group"], arguments.get("is_expert", False))
    if group is None:
        return original(module, *args, **kwargs)

    size, layout = arguments[size_argument], choice.under_construction.get()
    uneven = (size // arguments.get("stride", 1)) % group.size() != 0
    if layout and layout.vocabulary and size == layout.vocabulary.total:
        kwargs["partition"] = Partition.of(layout.vocabulary)
    elif not uneven and not ((layout or environment.forced()) and type(module) is stock):
        cuts.note(module, Split.balanced(size, group.size()), Use.DIRECT)
        return _build_stock(original, module, *args, **kwargs)
    if type(module) is not stock:
        shards = f"{size} features on {group.size()} ranks"
        raise refusals.refusal("other_layers", shards, type(module).__name__)
    module.__class__ = unaligned
    unaligned.construct(module, partial(original, module), *args, **kwargs)


def _build_stock(original: Original, module: Any, *args: Any, config: Any, **kwargs: Any) -> None:
    if not config.gradient_accumulation_fusion or layers._grad_accum_fusion_available:
        return original(module, *args, config=config, **kwargs)
    unfused = config_with(config, gradient_accumulation_fusion=False)
    original(module, *args, config=unfused, **kwargs)
    module.config = config
    te_specs.note("gradient_accumulation_fusion=False")


@patch(
    f"{LAYERS}:ColumnParallelLinear._forward_impl",
    reason="Its gather buffer assumes that all ranks bring the same number of rows.",
)
def multiply(original: Original, module: Any, input: Tensor, weight: Tensor, **options: Any) -> Any:
    group = module.tp_group
    rows = sequence.uneven_split_of_local(input, group) if options["sequence_parallel"] else None
    if rows is None:
        return original(module, input, weight, **options)
    shards = f"a sequence split as {rows.sizes}"
    if product_is_patched(original):
        whole = functions.gather(input, rows, group, sum_gradients=True)
        return original(module, whole, weight, **options | {"sequence_parallel": False})
    if options.get("output_dtype") not in (None, input.dtype):
        raise refusals.refusal("logit_dtype", shards)
    if options.get("grad_output_buffer") is not None or options.get("gtp_remat_size", 1) > 1:
        refusals.check_config(module.config, shards)
    fusion = options["gradient_accumulation_fusion"]
    return column_product(input, weight, options["bias"], group, rows, fusion)
