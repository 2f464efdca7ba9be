"""Turns Megatron's linears and embeddings into unaligned ones, where code names their class."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.tensor_parallel import layers
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_tp import environment
from mindspeed_tp.collectives import functions, sequence
from mindspeed_tp.collectives.history import registry_of
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.embedding import UnalignedVocabParallelEmbedding
from mindspeed_tp.layers.linear import (
    UnalignedColumnParallelLinear,
    UnalignedRowParallelLinear,
    gemm_is_patched,
)
from mindspeed_tp.layers.shard_spec import rows
from mindspeed_tp.layers.sharded import ShardedLayer, config_with
from mindspeed_tp.layers.state import state_of
from mindspeed_tp.layout import Split, axes, refusals
from mindspeed_tp.layout.reasons import Reason, Reasons
from mindspeed_tp.layout.split_registry import FeatureKind, FeatureSplit
from mindspeed_tp.ops.gemm import column_gemm
from mindspeed_tp_patches.engine import Call, never_compiled, patch
from mindspeed_tp_patches.policy import decisions, modules, specs
from mindspeed_tp_patches.stand_ins import absent
from mindspeed_tp_patches.upstream_fixes.layers import mark_as_split

LAYERS = "megatron.core.tensor_parallel.layers"
DIVIDES = "It needs a size that divides."

_UNALIGNED_CLASSES: dict[object, type] = {
    layers.ColumnParallelLinear: UnalignedColumnParallelLinear,
    layers.RowParallelLinear: UnalignedRowParallelLinear,
    layers.VocabParallelEmbedding: UnalignedVocabParallelEmbedding,
}
#: The axes of the linears that Megatron names, by their `tp_comm_buffer_name`.
_AXES = {"q_down_proj": axes.QUERY_LATENT, "kv_down_proj": axes.KV_LATENT}


@patch(f"{LAYERS}:VocabParallelEmbedding.__init__", reason=DIVIDES)
@patch(f"{LAYERS}:RowParallelLinear.__init__", reason=DIVIDES)
@patch(f"{LAYERS}:ColumnParallelLinear.__init__", reason=DIVIDES)
def build_local_layer(call: Call, module: Any) -> None:
    build_layer(call, module, _UNALIGNED_CLASSES[call.target.owner], _build_stock)
    is_column = call.target.owner is layers.ColumnParallelLinear
    if (
        is_column
        and module.config.defer_embedding_wgrad_compute
        and module.grad_output_buffer is None
    ):
        # Stock's `forward` appends to this in every layer, though only the output layer has one.
        module.embedding_activation_buffer = deque(maxlen=0)


def build_layer(
    call: Call, module: Any, unaligned: Any, build_stock: Callable[[Call, Any], None]
) -> None:
    """Runs in place of the constructor of a stock linear or embedding, the local ones and TE's.

    If the decision or the size calls for it, `module` becomes an instance of `unaligned`.
    Otherwise `build_stock` builds it, and its equal shards are registered.
    """
    allocate, args, options = partial(call.original, module), call.args[1:], dict(call.kwargs)
    # This is set if `ShardedLayer.__init__` got here through a user's patch of the constructor.
    if construct := state_of(module).construct:
        state_of(module).construct = None
        return construct(allocate, *args, **options)
    group = modules.tp_group(call.argument("tp_group"), call.argument("is_expert", False))
    if isinstance(module, ShardedLayer) or group is None:
        return call()

    size, stride = call.argument(unaligned.split_argument), call.argument("stride", 1)
    axis = _axis_of(call, size, group) if stride == 1 else axes.ANY
    decision, divides = decisions.current_decision(axis), size // stride % group.size() == 0
    is_subclass = type(module) is not call.target.owner and not _is_plain_output(call, module)
    is_wanted = decision and axis == axes.VOCABULARY if is_subclass else decision
    # With speeds the tokens are uneven, so even a layer outside any model must ask for its rows.
    is_forced = environment.forced() or len(environment.speeds()) == group.size()
    if divides and not is_wanted and (is_subclass or not is_forced):
        build_stock(call, module)
        return _register_stock(module, unaligned, Split.balanced(size, group.size()), group, stride)

    spec = None
    if decision and axis != axes.ANY:
        spec = replace(rows(decision.layout[axis]), axis=axis)
    if is_subclass and not (unaligned := specs.with_subclass(unaligned, type(module))):
        reasons = Reasons((Reason(f"{size} features"),), group.size())
        raise refusals.refusal("other_layers", reasons, type(module).__name__)
    module.__class__ = unaligned
    if call.target.owner in unaligned.__mro__:
        return module.construct(allocate, *args, spec=spec, **options)
    return module.__init__(*args, shard_spec=spec, **options)  # our own layer in place of TE's


def _is_plain_output(call: Call, module: object) -> bool:
    """On Megatron's `dev` branch, which slime uses, the output layer can also compute the loss."""
    if type(module).__module__ != "megatron.core.transformer.linear_cross_entropy":
        return False
    config = call.argument("config")
    return not (config.cross_entropy_loss_fusion and config.cross_entropy_fusion_impl == "linear")


def _axis_of(call: Call, size: int, group: ProcessGroup) -> str:
    """Returns the layer's axis, from its `tp_comm_buffer_name` or from its owner's constructor.

    A layer whose size differs from that axis's, such as a user's own, gets `axes.ANY`.
    """
    _, decision, of_owner = decisions.construction.get()
    axis = _AXES.get(call.argument("tp_comm_buffer_name", None), of_owner)
    split = decision.layout.splits.get(axis) if decision else None
    return axis if split and (split.total, split.ranks) == (size, group.size()) else axes.ANY


def _register_stock(
    module: Any, kind: type[ShardedLayer], split: Split, group: ProcessGroup, stride: int
) -> None:
    """Registers a layer of stock's, whose unaligned class would be `kind`."""
    is_inner = decisions.construction.get().is_in_a_model
    registry_of(group).record(
        FeatureSplit(split, FeatureKind.INNER) if is_inner else kind.standalone_split(split)
    )
    mark_as_split(module.weight, kind.split_dims["weight"], stride)
    parameters.register_stock(module, kind.split_dims, group, split.largest, stride)


def _build_stock(call: Call, module: layers.ColumnParallelLinear) -> None:
    config = call.argument("config")
    if not config.gradient_accumulation_fusion or layers._grad_accum_fusion_available:
        return call()
    call(config=config_with(config, gradient_accumulation_fusion=False))
    module.config = config
    absent.record("gradient_accumulation_fusion=False")


@patch(
    f"{LAYERS}:ColumnParallelLinear._forward_impl",
    reason="Its gather buffer assumes that all ranks bring the same number of rows.",
)
@never_compiled
def column_forward(
    call: Call, module: layers.ColumnParallelLinear, input: Tensor, weight: Tensor
) -> Tensor:
    group, options = module.tp_group, call.kwargs
    tokens = sequence.uneven_split_of_local(input, group) if options["sequence_parallel"] else None
    if tokens is None:
        return call()
    waiting = module.embedding_activation_buffer
    if waiting and waiting[-1] is input:  # Stock's deferred GEMM needs equal rows, so none is.
        waiting.pop()
    if gemm_is_patched(call.original):
        whole = functions.gather(input, tokens, group, sum_gradients=True)
        return call(input=whole, sequence_parallel=False, grad_output_buffer=None)
    if options.get("output_dtype") not in (None, input.dtype):
        raise refusals.refusal("logit_dtype", Reasons.of_sequence(tokens.total, tokens.ranks))
    if options.get("gtp_remat_size", 1) > 1:
        refusals.check_config(module.config, Reasons.of_sequence(tokens.total, tokens.ranks))
    fusion = options["gradient_accumulation_fusion"]
    return column_gemm(input, weight, options["bias"], group, tokens, fusion)
