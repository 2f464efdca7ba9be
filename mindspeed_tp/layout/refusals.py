"""The features that the unaligned layers lack, and the axes that each of them needs equal.

A feature is refused only if one of those axes is uneven. Otherwise the layers along them stay
stock's, and run it with stock's code. One that changes only speed is replaced, and not refused. A
feature leaves this table when it gains a parity test.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import axes, fp8
from mindspeed_tp.layout.mixers import GATED_DELTA_NET
from mindspeed_tp.layout.reasons import Reasons

#: The value of `experimental_attention_variant` for DeepSeek's sparse attention.
SPARSE_ATTENTION = "dsa"


class Needs(Enum):
    """The axes that a feature needs equal."""

    TOKENS = "the tokens"
    HEADS = "the heads"
    ONLY_EXPERTS = "the experts' number and widths"
    ATTENTION = "the heads and the tokens"
    EXPERTS = "the experts' number and widths, and the tokens"
    ALL_BUT_VOCABULARY = "all but the vocabulary"
    ALL = "all"

    def includes(self, axis: str) -> bool:
        if self is Needs.TOKENS:
            return axis == axes.TOKENS
        if self is Needs.HEADS:
            return axis == axes.ANY or axis in axes.OF_ATTENTION
        if self is Needs.ONLY_EXPERTS:
            return axis == axes.ANY or axis in axes.OF_EXPERTS
        if self is Needs.ALL or axis in (axes.ANY, axes.TOKENS):
            return True
        if self is Needs.ALL_BUT_VOCABULARY:
            return axis not in (axes.VOCABULARY, axes.NONE)
        return axis in (axes.OF_ATTENTION if self is Needs.ATTENTION else axes.OF_EXPERTS)


class Setting(NamedTuple):
    """A feature that is on: its key in `REFUSED`, and how the user has turned it on."""

    key: str
    text: str
    #: The config field that turns it on, if it is one of several in its entry.
    field: str = ""

    def needs_equal(self, axis: str) -> bool:
        """Whether it needs stock's equal shards along `axis`."""
        return REFUSED[self.key].needs.includes(axis)

    @property
    def needs_only_tokens(self) -> bool:
        return REFUSED[self.key].needs is Needs.TOKENS

    @property
    def instead(self) -> Mapping[str, object]:
        """The config's values that replace it, if it changes only speed."""
        values = REFUSED[self.key].instead
        return {self.field: values[self.field]} if self.field in values else values


class Conflict(NamedTuple):
    """A setting, and the uneven axes that it needs equal."""

    setting: Setting
    reasons: Reasons

    def as_log_line(self) -> str:
        (name, value), *_ = self.setting.instead.items()
        return (
            f"mindspeed-tp sets {name}={value!r}, which changes only the speed. "
            f"{REFUSED[self.setting.key].feature} ({self.setting.text}) does not run "
            f"{self.reasons.where()}."
        )


@dataclass(frozen=True)
class Refused:
    feature: str
    #: A way out. A part of the model's architecture has none but sizes that divide.
    hint: str = "Turn it off"
    needs: Needs = Needs.ALL
    #: The config fields that turn the feature on.
    fields: tuple[str, ...] = ()
    #: A field's name and a test of `(config, value)`. The field is refused only if that holds.
    condition: tuple[str, Callable[[Any, Any], object]] | None = None
    #: The config's values that replace a feature which changes only speed. The log names the first.
    instead: Mapping[str, object] = field(default_factory=dict)

    @property
    def names(self) -> tuple[str, ...]:
        """All config fields that can turn the feature on."""
        return (*self.fields, self.condition[0]) if self.condition else self.fields


def _option(feature: str, needs: Needs, fields: str) -> Refused:
    return Refused(feature, needs=needs, fields=tuple(fields.split()))


def _speed_only(feature: str, needs: Needs, fields: str) -> Refused:
    return replace(_option(feature, needs, fields), instead=dict.fromkeys(fields.split(), False))


def _architecture(feature: str, needs: Needs, fields: str) -> Refused:
    return Refused(feature, "", needs, tuple(fields.split()))


def _combination(
    feature: str, needs: Needs, hint: str, name: str, holds: Callable[[Any, Any], object]
) -> Refused:
    return Refused(feature, hint, needs, condition=(name, holds))


def _graphs_beside(what: str, needs: Needs, name: str) -> Refused:
    """The field `name` works on uneven shards, but with Python code that a graph would skip."""
    return Refused(
        f"A CUDA graph beside {what}",
        "Turn CUDA graphs off",
        needs,
        condition=(name, lambda config, _: config.cuda_graph_impl == "transformer_engine"),
        instead={"cuda_graph_impl": "none", "external_cuda_graph": False},
    )


#: A field is off if it is absent, None, 0 or False, or if it has the value listed here.
OFF: dict[str, object] = {
    **dict.fromkeys(["attention_cp_layout", "linear_cp_layout"], "zigzag"),
    "dsa_indexer_mode": "standard",
    "dsa_kernel_backend": "none",
    **dict.fromkeys(["mlp_chunks_for_training", "mlp_chunks_for_prefill"], 1),
    **dict.fromkeys(["gtp_weight_remat_size", "expert_gtp_weight_remat_size"], 1),
}
#: The fields that `megatron.training` sets from a flag of another name.
FLAGS = {
    "fp4": "fp4_format",
    "use_kitchen": "kitchen_config_file",
    "quant_recipe": "te_precision_config_file",
}

REFUSED: dict[str, Refused] = {
    "context_variants": _option(
        "Context parallelism of changing size, or in another token order",
        Needs.ALL_BUT_VOCABULARY,
        "hybrid_context_parallel dynamic_context_parallel attention_cp_layout linear_cp_layout",
    ),
    "moe_variants": _architecture(
        "A variant of the mixture of experts",
        Needs.ALL_BUT_VOCABULARY,
        "moe_num_hash_layers moe_shortcut_connection",
    ),
    "moe_kernels": _option(
        "A special kernel for the mixture of experts",
        Needs.EXPERTS,
        """moe_expert_rank_capacity_factor moe_token_dropping moe_megakernel_backend
        moe_paged_stash moe_single_grouped_weight
        moe_single_grouped_bias moe_shared_expert_glu_interleave_size
        use_grouped_gemm_for_shared_expert moe_training_matches_inference""",
    ),
    "interleaved_gates": _option(
        "Interleaved gates in the experts", Needs.ONLY_EXPERTS, "moe_mlp_glu_interleave_size"
    ),
    "moe_placement": _option(
        "Another placement of the experts",
        Needs.ALL_BUT_VOCABULARY,
        "moe_virtual_expert_load_balance moe_extended_tp",
    ),
    "mla_variants": _option(
        "Fused or absorbed multi-latent attention",
        Needs.ATTENTION,
        "mla_down_proj_fusion use_fused_mla_q_uproj use_fused_mla_kv_rope_quant cache_mla_latents",
    ),
    "mtp_variants": _architecture(
        "A variant of multi-token prediction",
        Needs.ALL,
        """mtp_standalone mtp_kl_loss_weight mtp_hsm mtp_loss_early_backward
        freeze_base_model_for_mtp""",
    ),
    "attention_variants": _combination(
        "A kind of attention or of mixer other than Gated DeltaNet, Mamba and sparse attention",
        Needs.ALL_BUT_VOCABULARY,
        "",
        "experimental_attention_variant",
        lambda _, variant: variant not in (*GATED_DELTA_NET, SPARSE_ATTENTION),
    ),
    "simplified_indexer": _architecture(
        "Sparse attention with the simplified indexer", Needs.ALL_BUT_VOCABULARY, "dsa_indexer_mode"
    ),
    "sparse_in_head_groups": _combination(
        "Sparse attention on more ranks than heads",
        Needs.HEADS,
        "Use no more ranks than heads",
        "dsa_indexer_topk",
        lambda config, _: (
            config.experimental_attention_variant == SPARSE_ATTENTION
            and config.num_attention_heads < config.tensor_model_parallel_size
        ),
    ),
    # FlashMLA takes only some numbers of heads, so ranks would run different collectives.
    "sparse_kernels": Refused(
        "A fused kernel for sparse attention",
        needs=Needs.HEADS,
        fields=("dsa_kernel_backend",),
        instead={"dsa_kernel_backend": "none"},
    ),
    "gdn_fusions": _speed_only(
        "A fusion inside Gated DeltaNet",
        Needs.ALL_BUT_VOCABULARY,
        "gdn_pre_gated_delta_rule_fusion gdn_gated_output_norm_fusion",
    ),
    "residual_variants": _architecture(
        "A widened residual stream",
        Needs.ALL_BUT_VOCABULARY,
        "enable_mhc_connections wide_residual",
    ),
    "heterogeneous": _architecture(
        "A different shape per layer", Needs.ALL_BUT_VOCABULARY, "heterogeneous_block_specs"
    ),
    "quantisation": _option(
        "FP4 or other quantisation",
        Needs.ALL_BUT_VOCABULARY,
        "fp4 use_kitchen quant_recipe",
    ),
    "fp8_logits": _option(
        "FP8 in the output layer or the loss", Needs.ALL, "fp8_output_proj cross_entropy_mxfp8_grad"
    ),
    "te_overlap": _speed_only(
        "Transformer Engine's overlap of communication", Needs.TOKENS, "tp_comm_overlap"
    ),
    "te_communication": _option(
        "An all-reduce in symmetric memory", Needs.ALL_BUT_VOCABULARY, "symmetric_ar_type"
    ),
    "te_fusions": _speed_only(
        "A fusion inside Transformer Engine's layers",
        Needs.ALL_BUT_VOCABULARY,
        """use_transformer_engine_op_fuser moe_use_grouped_tensor use_grouped_gemm_for_dense_mlp
        fused_residual_rmsnorm use_te_activation_func""",
    ),
    "qkv_rope": _speed_only("RoPE on the fused QKV rows", Needs.ATTENTION, "fused_single_qkv_rope"),
    "activation_storage": _option(
        "Distributing saved activations", Needs.ALL_BUT_VOCABULARY, "distribute_saved_activations"
    ),
    "packing_scheduler": _option(
        "A sequence packing scheduler", Needs.ALL_BUT_VOCABULARY, "sequence_packing_scheduler"
    ),
    "mlp_chunks": _option(
        "Chunking the MLP",
        Needs.ALL_BUT_VOCABULARY,
        "mlp_chunks_for_training mlp_chunks_for_prefill",
    ),
    "cuda_graphs": Refused(
        "A CUDA graph other than Transformer Engine's",
        "Set cuda_graph_impl to transformer_engine or none",
        condition=("cuda_graph_impl", lambda _, impl: impl not in ("none", "transformer_engine")),
        instead={
            "cuda_graph_impl": "none",
            "enable_cuda_graph": False,
            "inference_cuda_graph_scope": None,
        },
    ),
    "cuda_graphs_of_experts": _graphs_beside(
        "experts that are padded to their capacity",
        Needs.EXPERTS,
        "moe_pad_expert_input_to_capacity",
    ),
    "cuda_graphs_of_logits": _graphs_beside("qk_clip", Needs.ATTENTION, "qk_clip"),
    "gtp": _option(
        "Generalised tensor parallelism",
        Needs.ALL,
        "gtp_weight_remat_size expert_gtp_weight_remat_size",
    ),
    "meta_device": _option("Building on the meta device", Needs.ALL, "init_model_with_meta_device"),
    "batch_invariant": _option("Batch-invariant mode", Needs.ALL, "batch_invariant_mode"),
    "test_mode": _option("Megatron's test mode", Needs.ATTENTION, "test_mode"),
    "inference_kernels": _option(
        "An inference kernel",
        Needs.ALL_BUT_VOCABULARY,
        "flash_decode use_inference_optimized_layers",
    ),
    "fp8_recipe": _combination(
        "FP8 with a custom recipe",
        Needs.ALL_BUT_VOCABULARY,
        f"Use one of the recipes {', '.join(fp8.RECIPES)}",
        "fp8_recipe",
        lambda config, _: config.fp8 and not fp8.units_of(config),
    ),
    "fp8_uneven_experts": _combination(
        "FP8 with delayed scaling, on experts that do not divide the expert-parallel size",
        Needs.EXPERTS,
        "Use the recipe tensorwise",
        "fp8",
        lambda config, _: (
            fp8.recipe_of(config) == "delayed"
            and (config.num_moe_experts or 0) % config.expert_model_parallel_size
        ),
    ),
    "fp8_layers": Refused(
        "FP8 on layers other than Transformer Engine's",
        "Use TE's spec with TE installed, and do not force the unaligned layers",
    ),
    "moe_flex": Refused(
        "A backend of the flex dispatcher other than DeepEP",
        "Use the backend deepep, or the dispatcher alltoall",
        Needs.EXPERTS,
        condition=(
            "moe_flex_dispatcher_backend",
            lambda config, backend: (
                config.num_moe_experts
                and config.moe_token_dispatcher_type == "flex"
                and backend != "deepep"
            ),
        ),
        instead={"moe_token_dispatcher_type": "alltoall"},
    ),
    "moe_balancing": _combination(
        "Quantile balancing",
        Needs.EXPERTS,
        "",
        "moe_router_load_balancing_type",
        lambda config, kind: config.num_moe_experts and "quantile" in str(kind),
    ),
    "sinks_in_head_groups": _combination(
        "Learned attention sinks on more ranks than heads",
        Needs.ATTENTION,
        "Use no more ranks than heads",
        "softmax_type",
        lambda config, kind: (
            kind == "learnable" and config.num_attention_heads < config.tensor_model_parallel_size
        ),
    ),
    "few_tokens": Refused(
        "The combined 1F1B schedule or a CUDA graph, on fewer tokens than ranks", "Pad the sequence"
    ),
    "qk_clip": Refused(
        "qk_clip with the precision-aware optimizer, which keeps its own float32 weights",
        "Turn use_precision_aware_optimizer off",
    ),
    "inference": Refused(
        "Generation with dynamic batching, BERT, T5, a hybrid model, context parallelism or a "
        "sequence-parallel pipeline",
        "Use GPTModel with a StaticInferenceContext, which StaticInferenceEngine keeps only with "
        "legacy=True",
    ),
    "encoder_options": Refused(
        "BERT or T5 with context parallelism, or T5 with relative positions or a pipeline", ""
    ),
    "cross_attention": Refused("Cross attention with a sliding window or context parallelism", ""),
    "soft_cap": Refused(
        "Capped attention logits with ALiBi, sinks, or a function in place of the softmax module",
        "",
    ),
    "dropout_in_head_groups": Refused(
        "A hook or patch inside attention, with attention dropout on more ranks than heads",
        "Turn attention dropout off, or use no more ranks than heads",
    ),
    "upcycling": Refused(
        "Upcycling a dense model to experts that do not divide the expert-parallel size",
        "Upcycle at a size that divides, and resume from that checkpoint",
    ),
    "packed_format": Refused("A packed sequence in another format than thd", "Use thd"),
    "attention_bias": Refused("An attention_bias", ""),
    "logit_dtype": Refused("An output_dtype or logit_dtype", "Cast the output instead"),
    "other_models": Refused(
        "A model that is not made of Megatron's TransformerBlock",
        "Use one that is, such as GPTModel, or HybridModel",
    ),
    "own_models": Refused(
        "A model other than GPTModel, BertModel or T5Model, in a sequence-parallel pipeline",
        "Pad the sequence, or subclass GPTModel",
    ),
    "lora_layers": Refused(
        "ms-swift's LoRA on layers other than Transformer Engine's",
        "Do not force the unaligned layers",
    ),
    "other_adapters": Refused(
        "An adapter of Megatron-Bridge other than LoRA, or one for each of several split experts",
        "Use LoRA, with share_expert_adapters or with an expert_tensor_parallel_size of 1",
    ),
    "fused_log_probs": Refused(
        "Fusing the output layer with the log-probabilities, if a rank has none of the vocabulary"
    ),
    "fused_linear_tokens": Refused(
        "NeMo RL's use_linear_ce_fusion_loss",
        "Set make_sequence_length_divisible_by to a multiple of the TP size",
        Needs.TOKENS,
    ),
    "draft_model": Refused("NeMo RL's draft model", "Set policy.draft.enabled=false"),
    "shard_export": Refused(
        "Handing a rollout engine each rank's shards, as verl's delta_sharded does",
        "Send whole weights",
    ),
    "other_layers": Refused(
        "A custom linear, attention or expert layer",
        "Make the spec from Megatron's own classes, the local ones or those for TE",
    ),
    "own_split": Refused(
        "A subclass of a linear that adds a split parameter",
        "Put that in a layer of its own, from sharding.linear_like",
    ),
    "own_attention": Refused(
        "A subclass of attention that forms its own queries, keys and values, unless it is "
        "self-attention from a spec",
        "Name the class in a layer's spec, or use Megatron's own",
    ),
    "own_qkv": Refused(
        "A get_query_key_value_tensors that uses its input other than through linear_qkv, or "
        "returns tensors that are not by head",
        "Return Q, K, V and any gate as [sequence, batch, heads, size], from linear_qkv alone",
    ),
    "own_core": Refused(
        "A custom core attention that has parameters, or uses the tensor-parallel rank or group",
        "Use Megatron's own core attention",
    ),
    "own_head_norm": Refused(
        "A custom query or key norm that a subclass adds, on heads or KV groups that do not divide",
        "Name it in the spec. If it treats each head by itself, set normalizes_each_head = True on "
        "its class",
    ),
    "early_patch": Refused(
        "A patch of SelfAttention.get_query_key_value_tensors from before the adaptor's import",
        "Import the adaptor first",
    ),
    "other_optimizers": Refused(
        "Another optimizer, or Muon that is sharded by layer",
        "Use Adam, SGD, or Muon in another mode",
    ),
    "fsdp": Refused("FSDP", "Use Megatron's DistributedDataParallel"),
    "resharding": Refused("Online resharding", "Move the weights through a checkpoint"),
}


def refusal(key: str, reasons: Reasons, setting: str | None = None) -> UnsupportedError:
    """Returns the error for using `REFUSED[key]` on a model that is unaligned for `reasons`."""
    refused = REFUSED[key]
    feature = f"{refused.feature} ({setting})" if setting else refused.feature
    hints = ", or ".join(filter(None, (refused.hint, reasons.hint())))
    way_out = f" {hints[0].upper()}{hints[1:]}." if hints else ""
    return UnsupportedError(f"{feature} is not supported {reasons.where()}.{way_out}")


def refuse_all(conflicts: Sequence[Conflict]) -> None:
    """Raises one error that names all of the conflicts, if there are any."""
    lines = [str(refusal(setting.key, reasons, setting.text)) for setting, reasons in conflicts]
    if len(lines) > 1:
        raise UnsupportedError("\n- ".join([f"{len(lines)} settings are refused:", *lines]))
    if lines:
        raise UnsupportedError(lines[0])


def refuse_any(key: str, reasons: Reasons, settings: Mapping[str, bool]) -> None:
    """Raises for the first of `settings` that is on."""
    for setting, is_on in settings.items():
        if is_on:
            raise refusal(key, reasons, setting)


def fields_from_flags(flags: object) -> dict[str, object]:
    return {name: getattr(flags, flag) for name, flag in FLAGS.items() if hasattr(flags, flag)}


def refused_settings(config: object) -> Iterator[Setting]:
    """Yields each feature of the table that a Megatron config turns on."""
    for key, refused in REFUSED.items():
        for name in refused.fields:
            if (value := getattr(config, name, None)) and value != OFF.get(name):
                yield Setting(key, f"{name}={value!r}", name)
        if refused.condition:
            name, holds = refused.condition
            if (value := getattr(config, name, None)) and holds(config, value):
                yield Setting(key, f"{name}={value!r}")


def check_config(config: object, reasons: Reasons, axis: str = axes.TOKENS) -> None:
    """Raises if `config` turns on a feature that needs stock's layers along `axis`."""
    settings = refused_settings(config)
    refuse_all([Conflict(each, reasons) for each in settings if each.needs_equal(axis)])
