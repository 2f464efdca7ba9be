"""What is refused with uneven shards. A feature leaves this table when it gains a parity test."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mindspeed_tp import environment
from mindspeed_tp.errors import UnsupportedError


@dataclass(frozen=True)
class Refused:
    feature: str
    way_out: str = "Turn it off"
    #: The config fields that turn the feature on, each with the value that leaves it off.
    fields: Mapping[str, object] = field(default_factory=dict)


def _option(feature: str, **fields: object) -> Refused:
    return Refused(feature, fields=fields)


REFUSED: dict[str, Refused] = {
    "context_parallel": _option(
        "Context parallelism",
        context_parallel_size=1,
        hybrid_context_parallel=False,
        dynamic_context_parallel=False,
    ),
    "moe": _option("A mixture of experts", num_moe_experts=None),
    "mla": _option("Multi-latent attention", multi_latent_attention=False),
    "mtp": _option("Multi-token prediction", mtp_num_layers=None),
    "sinks": _option("An attention sink", softmax_type="vanilla"),
    "output_gate": _option("An attention output gate", attention_output_gate=False),
    "attention_logits": _option(
        "Capping, clipping or logging attention logits",
        attn_logit_softcapping=None,
        qk_clip=False,
        log_max_attention_logit=False,
    ),
    "attention_variants": _option(
        "Sparse attention, linear attention or Mamba",
        experimental_attention_variant=None,
        is_hybrid_model=False,
    ),
    "mrope": _option("Multimodal RoPE", mrope_section=None),
    "residual_variants": _option(
        "A widened residual stream", enable_mhc_connections=False, wide_residual=None
    ),
    "mup": _option("Maximal update parametrisation", use_mup=False),
    "heterogeneous": _option("A different shape per layer", heterogeneous_block_specs=False),
    "quantisation": _option(
        "FP8, FP4 or other quantisation", fp8=None, fp4=None, use_kitchen=False, quant_recipe=None
    ),
    "te_communication": _option(
        "Transformer Engine's communication", tp_comm_overlap=False, symmetric_ar_type=None
    ),
    "te_fusions": _option(
        "A fusion inside Transformer Engine's layers",
        fused_single_qkv_rope=False,
        fused_residual_rmsnorm=False,
        use_te_activation_func=False,
        use_transformer_engine_op_fuser=False,
        use_grouped_gemm_for_dense_mlp=False,
    ),
    "deferred_gradients": _option(
        "Deferring weight gradients", defer_embedding_wgrad_compute=False, delay_wgrad_compute=False
    ),
    "activation_storage": _option(
        "Distributing or offloading activations",
        distribute_saved_activations=False,
        cpu_offloading=False,
        fine_grained_activation_offloading=False,
    ),
    "packing_scheduler": _option("A sequence packing scheduler", sequence_packing_scheduler=None),
    "combined_schedule": _option(
        "The combined 1F1B schedule", overlap_moe_expert_parallel_comm=False
    ),
    "mlp_chunks": _option("Chunking the MLP", mlp_chunks_for_training=1),
    "cuda_graphs": _option(
        "A CUDA graph", cuda_graph_impl="none", enable_cuda_graph=False, external_cuda_graph=False
    ),
    "gtp": _option("Generalised tensor parallelism", gtp_weight_remat_size=1),
    "meta_device": _option("Building on the meta device", init_model_with_meta_device=False),
    "batch_invariant": _option("Batch-invariant mode", batch_invariant_mode=False),
    "test_mode": _option("Megatron's test mode", test_mode=False),
    "inference_kernels": _option(
        "An inference kernel", flash_decode=False, use_inference_optimized_layers=False
    ),
    "wide_residual": Refused("A float32 residual stream in half precision"),
    "inference": Refused("Generation with an inference_context", "Call the model without one"),
    "packed_format": Refused("A packed sequence in another format than thd", "Use thd"),
    "attention_bias": Refused("An attention_bias", "Leave it out"),
    "logit_dtype": Refused("An output_dtype or logit_dtype", "Cast the output instead"),
    "other_models": Refused("A model other than GPTModel", "Use GPTModel"),
    "other_layers": Refused(
        "A custom linear or attention layer", "Use Megatron's local or TE spec for GPT, unedited"
    ),
    "other_optimizers": Refused("Muon, or another optimizer on whole matrices", "Use Adam or SGD"),
    "fsdp": Refused("FSDP", "Use Megatron's DistributedDataParallel"),
    "resharding": Refused("Online resharding", "Move the weights through a checkpoint"),
}


def refusal(key: str, shards: str, setting: str | None = None) -> UnsupportedError:
    """The error for using `REFUSED[key]` with the uneven `shards`, which are given in words."""
    refused = REFUSED[key]
    feature = f"{refused.feature} ({setting})" if setting else refused.feature
    unforce = f"unset {environment.FORCE} and " if environment.forced() else ""
    return UnsupportedError(
        f"{feature} is not supported with uneven shards ({shards}). "
        f"{refused.way_out}, or {unforce}choose a tensor-parallel size that divides every size."
    )


def refused_field(config: Any) -> tuple[str, str] | None:
    """The first refused feature that a Megatron config turns on: its key, and the setting."""
    for key, refused in REFUSED.items():
        for name, off in refused.fields.items():
            # Fields come and go between Megatron versions; None and 0 mean off in all of them.
            value = getattr(config, name, None)
            if value and value != off:
                return key, f"{name}={value!r}"
    if getattr(config, "fp32_residual_connection", False) and (config.fp16 or config.bf16):
        return "wide_residual", "fp32_residual_connection=True"
    return None


def check_config(config: Any, shards: str) -> None:
    if found := refused_field(config):
        raise refusal(found[0], shards, found[1])
