"""Builds the Megatron model of a `Case`."""

import zlib
from dataclasses import replace

import torch
from megatron.core.models.bert.bert_layer_specs import (
    bert_layer_local_spec,
    get_bert_layer_with_transformer_engine_spec,
)
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.models.T5 import t5_spec
from megatron.core.models.T5.t5_model import T5Model
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layers import quantized
from mindspeed_tp.layers.sharded import ShardedLayer
from tests_extend.harness import config_fields, hybrids, other_models, shards
from tests_extend.harness.te_attention import ReferenceAttention, te_is_the_oracle

_YARN = {
    "rotary_scaling_factor": 4.0,
    "original_max_position_embeddings": 8,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "correction_range_round_to_int": True,
}


def make_config(case, tp=1, sequence=False, **changes):
    settings = {
        "num_layers": case.layers,
        "hidden_size": case.hidden,
        "num_attention_heads": case.heads,
        "num_query_groups": case.groups,
        "kv_channels": case.head_size,
        "ffn_hidden_size": case.ffn,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.2,  # ten times the usual, so that a wrong shard shows
        "use_cpu_initialization": True,
        "tensor_model_parallel_size": tp,
        "sequence_parallel": sequence,
        "transformer_impl": "transformer_engine" if case.te_spec and has_te() else "local",
    }
    kind = TransformerConfig
    if case.config.get("multi_latent_attention"):
        kind, settings["num_query_groups"] = MLATransformerConfig, case.heads
    settings |= case.config | changes
    config = kind(**settings)
    defaults = {name: getattr(kind, name, None) for name in settings}
    defaults["multi_latent_attention"] = False  # MLA's own class turns it on.
    config.set_by_test = {name for name in settings if settings[name] != defaults[name]}
    return config


class LatentCoreAttention(DotProductAttention):
    """Lets stock run MLA without TE: its local attention only lacks these two arguments."""

    def __init__(self, *args, k_channels=None, v_channels=None, **kwargs):
        super().__init__(*args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition


def make_model(case, config, move=True, stock=False, **options):
    make = (vars(other_models) | {"gpt": _gpt, "bert": _bert, "t5": _t5}).get(case.kind, case.kind)
    model = make(case, config, stock, {"position_embedding_type": "rope"} | case.model | options)
    if any(isinstance(m, ShardedLayer) and not m.shard_spec.split.even for m in model.modules()):
        config_fields.set_on_uneven_shards.update(config.set_by_test)
    return model.cuda() if move else model


def _bert(case, config, stock, options):
    spec = get_bert_layer_with_transformer_engine_spec() if case.te_spec else bert_layer_local_spec
    if stock and case.te_spec and "window_size" in case.config:
        # With a window, only TE's fused kernels give zeros for a query that is padding.
        spec.submodules.self_attention.submodules.core_attention = ReferenceAttention
    return BertModel(config, 2, spec, case.vocabulary, max(case.lengths), **options)


def _t5(case, config, stock, options):
    options.pop("vp_stage", None)
    encoder = replace(
        config, num_layers=config.pipeline_model_parallel_size, ffn_hidden_size=2 * case.ffn
    )
    kind = "transformer_engine_default" if case.te_spec else "local"
    specs = (
        getattr(t5_spec, f"{side}_model_with_{kind}_spec")() for side in ("encoder", "decoder")
    )
    return T5Model(config, encoder, *specs, case.vocabulary, 2 * max(case.lengths) + 9, **options)


def _set_attention(spec, case, stock):
    kind = case.mask_type
    if stock and case.te_spec:
        if not te_is_the_oracle(case):
            spec.submodules.core_attention = ReferenceAttention
    elif stock:
        kind = "causal" if "causal" in kind else kind  # It knows no other causal type.
        if case.config.get("multi_latent_attention"):
            spec.submodules.core_attention = LatentCoreAttention
    spec.params["attn_mask_type"] = AttnMaskType[kind]


def _gpt(case, config, stock, options):
    spec = get_gpt_layer_local_spec(
        num_experts=config.num_moe_experts,
        moe_grouped_gemm=False,
        qk_layernorm=config.qk_layernorm,
        qk_l2_norm=getattr(config, "qk_l2_norm", False),
        multi_latent_attention=config.multi_latent_attention,
        normalization=config.normalization,
    )
    te_spec = case.te_spec and (has_te() or not stock)
    if te_spec:
        names = "qk_layernorm", "qk_l2_norm", "multi_latent_attention"
        spec = get_gpt_layer_with_transformer_engine_spec(
            config.num_moe_experts,
            case.config.get("moe_grouped_gemm", True),
            **{name: getattr(config, name, False) for name in names},
        )
    stage = {"vp_stage": options.get("vp_stage")}
    if case.config.get("experimental_attention_variant"):
        spec = hybrids.block_spec(config, te_spec, **stage)
    elif config.num_moe_experts and config.moe_layer_freq != 1:
        spec = get_gpt_decoder_block_spec(config, te_spec, config.normalization, **stage)
    for layer in getattr(spec, "layer_specs", [spec]):
        is_sparse = "dsa_indexer_topk" in case.config
        if hasattr(layer.submodules.self_attention.submodules, "core_attention") and not is_sparse:
            _set_attention(layer.submodules.self_attention, case, stock)
    if config.mtp_num_layers:
        options["mtp_block_spec"] = get_gpt_mtp_block_spec(config, spec, te_spec, **stage)
    if options["position_embedding_type"] == "yarn":
        vars(config).update({f"yarn_{name}": value for name, value in _YARN.items()})
    model = GPTModel(config, spec, case.vocabulary, max(case.lengths), **options)
    for name, module in model.named_modules():
        if stock and config.add_bias_linear and "local_experts" in name and name.endswith("fc2"):
            # On one rank, stock adds an expert's bias in place to a view, which autograd forbids.
            module.register_forward_hook(lambda _, __, pair: (pair[0].clone(), pair[1]))
    return model


def perturb(chunks, matrices=False):
    """Biases start at 0 and norms at 1, where a wrong shard would not show."""
    for name, parameter, dim, partition in shards.named_shards(chunks):
        if parameter.dim() == 1 or matrices:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            noise = torch.randn(shards.whole_shape(parameter, dim, partition), generator=generator)
            drawn = parameter.dim() > 1 or name.endswith(
                ("softmax_offset", "router.bias", *hybrids.DRAWN_BY_RANK)
            )
            own = 0.2 * shards.own_part(noise, dim, partition, name).to(
                parameter.device, parameter.dtype
            )
            quantized.assign(parameter, own if drawn and matrices else parameter.detach() + own)
