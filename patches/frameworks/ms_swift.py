"""Patches ms-swift, and mcore-bridge, the package that has its models and converts weights."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import Attention
from torch import Tensor
from torch.nn import Module

from mindspeed_tp import environment, sharding
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers import parameters
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layers.state import decision_of
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.split import logits_width
from mindspeed_tp.ops.logits import reset_spare_columns
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.frameworks import routers
from mindspeed_tp_patches.policy import decisions, modules
from mindspeed_tp_patches.policy.model_state import model_state
from mindspeed_tp_patches.policy.unused import unused_by
from mindspeed_tp_patches.stand_ins import te_specs

MODEL = "mcore_bridge.model.gpt_model:GPTModel"
BRIDGE = "mcore_bridge.bridge.gpt_bridge:GPTBridge"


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
    if config.task_type == "seq_cls" and model.post_process and not config.perform_initialization:
        model.output_layer.weight.data.zero_()  # ms-swift draws a new head only if it is all zeros.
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
