"""Megatron's linear and embedding classes, where code names them instead of going by a spec."""

from __future__ import annotations

from functools import partial
from typing import Any

from megatron.core import ModelParallelConfig
from megatron.core.tensor_parallel import layers
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp import environment
from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp.collectives.sizes import cuts_of
from mindspeed_tp.layers import holdings
from mindspeed_tp.layers.embedding import UnalignedVocabParallelEmbedding
from mindspeed_tp.layers.linear import (
    UnalignedColumnParallelLinear,
    UnalignedRowParallelLinear,
    gemm_is_patched,
)
from mindspeed_tp.layers.sharded import ShardedLayer, config_with
from mindspeed_tp.layout import Partition, Split, refusals
from mindspeed_tp.layout.cuts import Cut, Use
from mindspeed_tp.layout.reasons import Reason, Reasons
from mindspeed_tp.ops.gemm import column_gemm
from mindspeed_tp_patches.engine import Call, never_compiled, patch
from mindspeed_tp_patches.policy import decisions, modules
from mindspeed_tp_patches.stand_ins import absent
from mindspeed_tp_patches.upstream_fixes.layers import mark_as_split

LAYERS = "megatron.core.tensor_parallel.layers"
DIVIDES = "It needs a size that divides."

# For each stock class: its unaligned subclass, and the argument that holds the size to split.
_COUNTERPARTS: dict[object, tuple[Any, str]] = {
    layers.ColumnParallelLinear: (UnalignedColumnParallelLinear, "output_size"),
    layers.RowParallelLinear: (UnalignedRowParallelLinear, "input_size"),
    layers.VocabParallelEmbedding: (UnalignedVocabParallelEmbedding, "num_embeddings"),
}


@patch(f"{LAYERS}:VocabParallelEmbedding.__init__", reason=DIVIDES)
@patch(f"{LAYERS}:RowParallelLinear.__init__", reason=DIVIDES)
@patch(f"{LAYERS}:ColumnParallelLinear.__init__", reason=DIVIDES)
def build_layer(
    call: Call,
    module: Any,
    config: ModelParallelConfig,
    tp_group: ProcessGroup | None,
    is_expert: bool = False,
    stride: int = 1,
) -> None:
    """Turns the instance into the unaligned subclass where that is due."""
    allocate, args, options = partial(call.original, module), call.args[1:], dict(call.kwargs)
    if "requested_partition" in vars(module):
        partition = vars(module).pop("requested_partition")
        return module.construct(allocate, *args, partition=partition, **options)
    group = modules.tp_group(tp_group, is_expert)
    if isinstance(module, ShardedLayer) or group is None:
        return call()

    stock = call.target.owner
    unaligned, size_argument = _COUNTERPARTS[stock]
    size, decision = call.argument(size_argument), decisions.under_construction.get()
    is_vocabulary = decision is not None and size == decision.shape.vocabulary
    needed = is_vocabulary or (size // stride) % group.size() != 0
    if not needed and not ((decision or environment.forced()) and type(module) is stock):
        record_equal_cut(unaligned, size, group)
        _build_stock(call, module, config)
        mark_as_split(module.weight, unaligned.sharded_dims["weight"], stride)
        return holdings.note_equal(
            module, unaligned.sharded_dims, group, size // group.size(), stride
        )
    if type(module) is not stock:
        own = Reasons((Reason(f"{size} features"),), group.size())
        reasons = decision.reasons if decision and is_vocabulary else own
        raise refusals.refusal("other_layers", reasons, type(module).__name__)
    if decision and stride == 1 and (split := decision.layout.of_linear(size, group.size())):
        options["partition"] = Partition.of(split)
    module.__class__ = unaligned
    unaligned.construct(module, allocate, *args, **options)


def record_equal_cut(kind: type[ShardedLayer], size: int, group: ProcessGroup) -> None:
    """Records the cut of a layer of stock's, whose unaligned class would be `kind`."""
    split = Split.balanced(size, group.size())
    cut = Cut(split, Use.INNER) if decisions.is_in_a_model.get() else kind.direct_cut(split)
    cuts_of(group).record(cut)


def _build_stock(
    call: Call, module: layers.ColumnParallelLinear, config: ModelParallelConfig
) -> None:
    if not config.gradient_accumulation_fusion or layers._grad_accum_fusion_available:
        return call()
    call(config=config_with(config, gradient_accumulation_fusion=False))
    module.config = config
    absent.note("gradient_accumulation_fusion=False")


@patch(
    f"{LAYERS}:ColumnParallelLinear._forward_impl",
    reason="Its gather buffer assumes that all ranks bring the same number of rows.",
)
@never_compiled
def multiply(
    call: Call, module: layers.ColumnParallelLinear, input: Tensor, weight: Tensor
) -> Tensor:
    group, options = module.tp_group, call.kwargs
    rows = sequence.uneven_split_of_local(input, group) if options["sequence_parallel"] else None
    if rows is None:
        return call()
    if gemm_is_patched(call.original):
        whole = functions.gather(input, rows, group, sum_gradients=True)
        return call(input=whole, sequence_parallel=False)
    if options.get("output_dtype") not in (None, input.dtype):
        raise refusals.refusal("logit_dtype", Reasons.of_sequence(rows.total, rows.ranks))
    if options.get("grad_output_buffer") is not None or options.get("gtp_remat_size", 1) > 1:
        refusals.check_config(module.config, Reasons.of_sequence(rows.total, rows.ranks))
    fusion = options["gradient_accumulation_fusion"]
    return column_gemm(input, weight, options["bias"], group, rows, fusion)
