"""Patches ms-swift, and mcore-bridge, the package that has its models, weights and LoRA."""

from __future__ import annotations

import copy
import math
import re
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import dist_checkpointing
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import Attention
from torch import Tensor
from torch.nn import Module

from mindspeed_tp import environment, sharding
from mindspeed_tp.backends import libraries
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.checkpoints import placed_by
from mindspeed_tp.layers.like_te.linear import NormFirst
from mindspeed_tp.layers.shard_spec import ShardSpec
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.split import logits_width
from mindspeed_tp.ops.logits import reset_spare_columns
from mindspeed_tp.sharding import factors
from mindspeed_tp_patches.engine import Call, patch, temporary
from mindspeed_tp_patches.frameworks import routers
from mindspeed_tp_patches.policy import decisions, modules
from mindspeed_tp_patches.policy.model_state import model_state
from mindspeed_tp_patches.policy.unused import unused_by
from mindspeed_tp_patches.stand_ins import te_specs

MODEL = "mcore_bridge.model.gpt_model:GPTModel"
BRIDGE = "mcore_bridge.bridge.gpt_bridge:GPTBridge"
LORA = "mcore_bridge.tuners.lora:LoraParallelLinear"
GATE_AND_UP = "It stores the gate and up rows of a LoRA factor rank by rank."


@patch(
    f"{MODEL}.__init__",
    reason="It pads the vocabulary, and an MLP's tokens, by the TP size, which changes the loss.",
)
def build_model(
    call: Call, model: Any, config: TransformerConfig, transformer_layer_spec: object
) -> None:
    splits_tokens = config.sequence_parallel and config.tensor_model_parallel_size > 1
    if config.mlp_padding_free and splits_tokens and routers.count_tokens(config):
        config.mlp_padding_free = False
        environment.warn_once_per_job(
            "mindspeed-tp turns mlp_padding_free off. Under sequence parallelism it adds tokens "
            "that the routers would count."
        )
    spec, ranks = transformer_layer_spec, config.tensor_model_parallel_size
    preferred, unused = te_specs.preferred_by(spec), unused_by(spec, config)
    if decisions.decision_for(config, ranks, preferred=preferred, unused=unused):
        model_state(model).requested_vocabulary = config.padded_vocab_size
    call()
    base: Any = call.target.owner
    has_own_head = type(model)._forward_output_layer is not base._forward_output_layer
    has_spare_columns = model.vocab_size % config.tensor_model_parallel_size
    is_padded = model.vocab_size > config.padded_vocab_size
    if config.task_type == "causal_lm" and (is_padded or (has_own_head and has_spare_columns)):
        model._forward_output_layer = partial(_logits_of_true_tokens, model)


@patch(
    "mcore_bridge.model.hybrid_model:HybridModel.__init__",
    reason="It pads the vocabulary by the TP size, which changes the loss.",
)
def build_hybrid(call: Call, model: Module, config: Any) -> None:
    model_state(model).requested_vocabulary = config.padded_vocab_size
    call()


def _logits_of_true_tokens(model: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Masks the logits of the vocabulary's padding, also after a soft cap.

    On stock's layers the weights keep their rows of padding, and so checkpoints stay as they are.
    """
    logits = type(model)._forward_output_layer(model, *args, **kwargs)
    width = logits.size(-1)
    first = 0 if width == model.vocab_size else width * model.pg_collection.tp.rank()
    return reset_spare_columns(logits, min(max(model.config.padded_vocab_size - first, 0), width))


@patch(
    f"{MODEL}._forward_generative_reranker",
    reason="It starts a rank's vocabulary at rank x its weight's rows.",
)
def rerank(call: Call, model: Any, output_weight: Tensor | None) -> Tensor:
    """Pads the weight with a row of zeros for each spare column of the logits."""
    weight = model.output_layer.weight if output_weight is None else output_weight
    spare = logits_width(model.vocab_size, model.pg_collection.tp.size()) - len(weight)
    return call(output_weight=F.pad(weight, (0, 0, 0, spare))) if spare else call()


@patch(
    "mcore_bridge.model.modules.multi_latent_attention"
    ":MLASelfAttention.get_query_key_value_tensors",
    reason="It suits uneven heads, but gathers the rotary key even without sequence parallelism.",
)
def latent_query_key_value(call: Call, attention: Attention) -> object:
    decision = decision_of(attention)
    if decision and decision.reasons.ranks > 1 and not attention.config.sequence_parallel:
        raise UnsupportedError("ms-swift's MLA needs --sequence_parallel true on several ranks.")
    return call()


@patch(
    "swift.megatron.utils.megatron_lm_utils:warmup_jit_function",
    reason="It halves a rank's FFN width, which may be odd.",
)
def warm_up(call: Call, config: TransformerConfig) -> None:
    width = round_up(config.ffn_hidden_size, 2 * config.tensor_model_parallel_size)
    call(config=config_with(config, ffn_hidden_size=width))


@patch(
    "swift.megatron.utils.utils:get_padding_to",
    reason="At an odd TP size, its padding does not fill the two chunks of each CP rank.",
)
def pad_for_context_parallelism(call: Call, args: Any) -> int | None:
    multiple, ranks = call(), args.context_parallel_size
    return math.lcm(multiple, 2 * ranks) if ranks > 1 else multiple


@patch(
    "swift.megatron.utils.megatron_lm_utils:save_mcore_checkpoint",
    reason="By default the optimizer's state loads only at the TP size that saved it.",
)
def save_checkpoint(call: Call, args: Any, models: list[Module]) -> object:
    if modules.reasons_in(*models):
        args.dist_ckpt_optim_fully_reshardable = True
    return call()


def _listed(tensors: Tensor | list[Tensor] | None) -> list[Any]:
    return list(tensors) if isinstance(tensors, (list, tuple)) else [tensors]


def on_one_rank(call: Call) -> Call:
    """Returns the same call on a copy of the bridge with TP=1, which neither splits nor gathers."""
    bridge = copy.copy(call.args[0])
    bridge.tp_size = bridge.etp_size = 1
    bridge.tp_rank = bridge.etp_rank = 0
    return Call(call.target, (bridge, *call.args[1:]), call.kwargs)


@patch(f"{BRIDGE}._set_weight", reason="It splits weights into equal shards.")
def load_weight(
    call: Call,
    bridge: object,
    mg_param: Tensor | list[Tensor],
    hf_weight: Tensor,
    mg_key: str,
    hf_scale_inv: Tensor | None,
) -> None:
    """`mg_param` may list one parameter per local expert, and `hf_weight` then has them all."""
    weights = _listed(mg_param)
    spec = parameters.uneven_spec_of(weights[0])
    if spec is None:
        return call()
    if hf_scale_inv is not None:
        raise UnsupportedError(
            f"{mg_key} is stored in blocks of FP8, which uneven shards would cut through. Convert "
            "the model to bf16 first."
        )
    wholes = hf_weight.reshape(len(weights), *spec.whole_shape(weights[0]))
    shards = [sharding.shard(*pair) for pair in zip(weights, wholes, strict=True)]
    return on_one_rank(call)(hf_weight=torch.cat(shards))


@patch(
    f"{BRIDGE}._split_tp",
    reason="It pads any output layer by the TP size, also a reward model's, which is not split.",
)
def pad_only_a_vocabulary(call: Call, bridge: object, tp_dim: int | None) -> Tensor:
    return call(is_embedding=False) if tp_dim is None else call()


@patch(f"{BRIDGE}._get_weight", reason="It gathers equal shards.")
def export_weight(
    call: Call, bridge: Any, mg_weight: Tensor | list[Tensor] | None, mg_key: str | None
) -> object:
    """Gathers uneven shards first. `mg_weight` is None on pipeline stages that do not own it."""
    weights = _listed(mg_weight)
    if parameters.uneven_spec_of(weights[0]) is None:
        return call()
    return on_one_rank(call)(mg_weight=[sharding.gather(each) for each in weights])


@patch(
    "swift.megatron.utils.utils:prepare_adapter",
    reason="It would skip the layers that are not Transformer Engine's.",
)
def add_adapter(call: Call, model: Module) -> Module:
    for decision in filter(None, map(decision_of, model.modules())):
        if libraries.has_te() and not decision.keeps_te:
            raise refusals.refusal("lora_layers", decision.reasons)
    return call()


@patch(f"{LORA}.update_layer", reason="It builds the factors from sizes, and so as equal shards.")
def build_factors(call: Call, lora: Any, adapter_name: str) -> None:
    if not libraries.has_te():
        _describe_as_on_ascend(lora)
    call()
    if lora.is_grouped and not libraries.has_te():
        _mark_as_experts(lora, adapter_name)
    if spec := _spec_to_match(lora):
        _match_base_shards(lora, adapter_name)
        for both in (lora.lora_A, lora.lora_B):
            factors.reduce_gradients_like(lora.base_layer, both[adapter_name])
        if spec.dim:
            dropout = factors.dropout_on_shards(lora.base_layer, lora.lora_dropout[adapter_name])
            lora.lora_dropout[adapter_name] = dropout
        lora.set_adapter(lora.active_adapters)


@patch(
    "mcore_bridge.tuners.lora:_use_legacy_npu_local_linear",
    only_if=lambda: not libraries.has_te(),
    reason="Without MindSpeed it takes torch's Linear, which each TP rank would save as its own.",
)
def use_torchs_linear(call: Call) -> bool:
    return False


def _spec_to_match(lora: Any) -> ShardSpec | None:
    """Returns the base layer's spec, if the factor that mcore-bridge builds would not suit it."""
    spec = parameters.weight_spec(lora.base_layer)
    # It tells only TE's layers that the caller communicates, as an overlapped shared expert does.
    if getattr(lora.base_layer, "explicit_expert_comm", False) and not lora.is_expert:
        return spec
    return parameters.unless_stock(spec)


def _describe_as_on_ascend(lora: Any) -> None:
    """Without TE, mcore-bridge wants whole sizes, and computes the base layer's norm again."""
    base = lora.base_layer
    shape = list((base.weight0 if lora.is_grouped else base.weight).shape)
    if spec := parameters.weight_spec(base):
        shape[spec.dim] *= spec.split.ranks  # So the factor gets this rank's size.
    lora.out_features, lora.in_features = shape
    if isinstance(base, NormFirst):
        vars(base).update(_layernorm=base.normalize, _rmsnorm=base.normalize)


def _mark_as_experts(lora: Any, name: str) -> None:
    """Megatron's gradient norm would take the TP ranks' different experts for replicas."""
    for factor in (lora.lora_A[name], lora.lora_B[name]):
        factors.reduce_gradients_like(lora.base_layer, factor)
        for parameter in factor.parameters():
            vars(parameter)["tensor_model_parallel"] = True


def _match_base_shards(lora: Any, name: str) -> None:
    """Rebuilds the split LoRA factor with the same shards as its base layer."""
    if (spec := _spec_to_match(lora)) is None:
        return
    split, size = (lora.lora_A, "output_size") if spec.dim else (lora.lora_B, "input_size")
    if not hasattr(built := split[name], "mindspeed_tp_matches"):
        has_bias = getattr(built, "use_bias", getattr(built, "bias", None) is not None)
        options: dict[str, Any] = {size: lora.r[name], "bias": has_bias}
        split[name] = sharding.linear_like(lora.base_layer, init_method=lambda _: None, **options)
        split[name].mindspeed_tp_matches = True
        split[name].to(built.weight.device, built.weight.dtype).load_state_dict(built.state_dict())


@patch(f"{LORA}.reset_lora_parameters", reason="It draws a factor by the width of one shard.")
def draw_factors(call: Call, lora: Any, adapter_name: str, init_lora_weights: object) -> None:
    spec = parameters.unless_stock(parameters.weight_spec(lora.base_layer))
    if spec is None or spec.dim == 0 or init_lora_weights is False:
        return call()
    _match_base_shards(lora, adapter_name)
    weight = lora.lora_A[adapter_name].weight
    whole = weight.new_empty(spec.whole_shape(weight))
    with temporary.attributes(weight, data=whole):
        call()
    return factors.copy_from_first_rank(weight, whole, spec.group)


#: While an adapter is loaded: the TP size whose equal shards lie end to end in the checkpoint, and
#: whether the unaligned layers saved it. They save in the order of TP=1.
_stored_order: ContextVar[tuple[int, bool] | None] = ContextVar("stored_order", default=None)


@patch("swift.megatron.utils.megatron_lm_utils:load_mcore_checkpoint", reason=GATE_AND_UP)
def load_checkpoint(call: Call, args: object, load_arg: str) -> object:
    if "adapter" not in load_arg or getattr(args, "use_megatron_fsdp", False):
        return call()
    with temporary.value(_stored_order, _order_in(Path(getattr(args, load_arg)))):
        return call()


def _order_in(root: Path) -> tuple[int, bool] | None:
    from mindspeed_tp.checkpoint.torch_dist import iteration_folder, read_metadata

    folder = iteration_folder(root)
    for key, stored in read_metadata(folder).state_dict_metadata.items():
        is_gated_factor = re.search(r"decoder\.layers\..*\.linear_fc1\.lora_B\..*weight$", key)
        if is_gated_factor and ".experts." not in key:
            saved = dist_checkpointing.load_common_state_dict(str(folder))["args"]
            ranks = saved.tensor_model_parallel_size
            is_ours = len({chunk.offsets[-2] for chunk in getattr(stored, "chunks", ())}) > ranks
            return (1, True) if is_ours else (ranks, False)
    return None


@patch(f"{LORA}.sharded_state_dict", reason=GATE_AND_UP)
def describe_factors(call: Call, lora: Any, prefix: str) -> dict[str, Any]:
    entries, order = call(), _stored_order.get()
    spec = parameters.weight_spec(lora.base_layer)
    if not (order and spec and prefix.endswith("linear_fc1.") and len(spec.own) == 2):
        return entries
    stored_ranks, is_ours = order
    if lora.is_expert or not (is_ours or not spec.is_stock):
        return entries
    ranges = tuple(
        tuple(run for rows in own for run in _as_stored(rows, spec.split.total, stored_ranks))
        for own in spec.ranges
    )
    offsets, metadata = call.argument("sharded_offsets"), call.argument("metadata")
    for name, factor in lora.lora_B.items():
        own_prefix = f"{prefix}lora_B.{name}."
        own_entries = factor.sharded_state_dict(own_prefix, offsets, metadata)
        for key in (f"{own_prefix}weight", f"{own_prefix}bias"):
            if key in entries and own_entries[key].data.numel():
                entries[key] = placed_by(replace(spec, ranges=ranges), own_entries[key])
    return entries


def _as_stored(rows: range, total: int, ranks: int) -> list[range]:
    """Maps rows in the order (gate, up) to the stored order (gate 0, up 0, gate 1, up 1, ...)."""
    width, runs = total // (2 * ranks), []
    for piece in range(rows.start // width, (rows.stop - 1) // width + 1):
        is_up, rank = divmod(piece, ranks)
        shift = (2 * rank + is_up - piece) * width
        start, stop = max(rows.start, piece * width), min(rows.stop, (piece + 1) * width)
        runs.append(range(start + shift, stop + shift))
    return runs
