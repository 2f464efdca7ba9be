"""A training step of Megatron's GPT, with its DDP and optimizer."""

from __future__ import annotations

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import layers as stock_layers
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import TransformerConfig

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.layout import ModelShape


def make_config(shape: ModelShape, layers: int, dtype: torch.dtype, **more: Any) -> Any:
    """Llama's style for a gated MLP, and GPT-2's for a plain one."""
    ranks = dist.get_world_size()
    for mixer in shape.mixers:
        more |= {
            "experimental_attention_variant": "gated_delta_net",
            "linear_attention_freq": 4,
            "linear_conv_kernel_dim": 4,
            "linear_num_value_heads": mixer.heads,
            "linear_num_key_heads": mixer.groups,
            "linear_value_head_dim": mixer.head_size,
            "linear_key_head_dim": mixer.state_size,
        }
    return TransformerConfig(
        tensor_model_parallel_size=ranks,
        sequence_parallel=ranks > 1,
        num_layers=layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_query_groups=shape.groups,
        kv_channels=shape.head_size,
        ffn_hidden_size=shape.ffn,
        gated_linear_unit=shape.gated,
        activation_func=F.silu if shape.gated else F.gelu,
        normalization="RMSNorm" if shape.gated else "LayerNorm",
        add_bias_linear=not shape.gated,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        **more,
    )


def make_model(config: Any, shape: ModelShape, length: int, te: bool = False) -> Any:
    if shape.mixers:
        from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs

        spec = specs.get_transformer_block_with_experimental_attention_variant_spec(config)
    elif te:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization=config.normalization)
    positions = "rope" if shape.gated else "learned_absolute"
    return GPTModel(
        config,
        spec,
        shape.vocabulary,
        length,
        position_embedding_type=positions,
        share_embeddings_and_output_weights=True,
    )


def in_ddp(shape: ModelShape, layers: int, length: int, dtype: torch.dtype, te: bool) -> Any:
    ranks = dist.get_world_size()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    ours = environment.forced() or bool(shape.uneven_sizes(ranks))
    # On by default in Megatron's scripts. Stock's layers need Apex for it.
    fusion = ours or stock_layers._grad_accum_fusion_available
    fusions = {"gradient_accumulation_fusion": fusion}
    if current_backend().device == "cuda":
        fusions |= {
            "bias_activation_fusion": True,
            "bias_dropout_fusion": True,
            "apply_rope_fusion": shape.gated and has_te(),
            "masked_softmax_fusion": find_spec("scaled_masked_softmax_cuda") is not None,
        }
    config = make_config(shape, layers, dtype, **fusions)
    model = make_model(config, shape, length, te).cuda()
    for part in model.modules():  # TE's layers need no Apex for that fusion.
        if hasattr(part, "fuse_wgrad_accumulation"):
            part.fuse_wgrad_accumulation = True
    model = Float16Module(config, model) if config.bf16 else model
    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    return DistributedDataParallel(config, ddp, model)


def make_step(
    shape: ModelShape, layers: int, text: torch.Tensor, dtype: torch.dtype, te: bool
) -> Callable[[], None]:
    parallel_state.initialize_model_parallel(dist.get_world_size())
    model = in_ddp(shape, layers, length := text.size(1) - 1, dtype, te)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-5, bf16=model.config.bf16), [model])
    positions = torch.arange(length, device=text.device)[None]

    def step() -> None:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        model(text[:, :-1], positions, None, labels=text[:, 1:]).mean().backward()
        finalize_model_grads([model])
        optimizer.step()

    return step
