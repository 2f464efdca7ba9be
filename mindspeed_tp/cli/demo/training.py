"""The training loop on the demo's ranks: plain Megatron code, with the adaptor loaded."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from tqdm import trange

from mindspeed_tp.cli.demo.job import Job
from mindspeed_tp_patches import stock_megatron

BATCH = 4


def losses_beside_one_rank(job: Job) -> tuple[list[float], list[float]]:
    """Returns the losses with TP over all ranks, and those of stock Megatron at TP 1."""
    parallel_state.initialize_model_parallel(dist.get_world_size())
    sharded = train(job)
    parallel_state.destroy_model_parallel()
    on_one_rank = train_stock(job, title="")
    parallel_state.destroy_model_parallel()
    return sharded, on_one_rank


def train_sharded(job: Job) -> list[float]:
    ranks = dist.get_world_size()
    parallel_state.initialize_model_parallel(ranks)
    with stock_megatron():
        refusal = _stock_error(job)
    if dist.get_rank() == 0:
        outcome = "refuses this shape" if refusal else "takes this shape too"
        print(f"Stock Megatron at TP {ranks} {outcome}\n{textwrap.indent(refusal, '  ')}\n")
        print("Training on the Python language reference", flush=True)
    return train(job, f"TP {ranks}")


def train_stock(job: Job, title: str = "stock, 1 rank") -> list[float]:
    parallel_state.initialize_model_parallel(1)
    with stock_megatron():
        return train(job, title)


def _stock_error(job: Job) -> str:
    """Returns the error that stock raises for this shape, or an empty string."""
    try:
        _build(job, sequence_parallel=False)
        tensor_parallel.scatter_to_sequence_parallel_region(torch.zeros(job.length).cuda())
    except (AssertionError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return ""


def _build(job: Job, sequence_parallel: bool) -> GPTModel:
    torch.manual_seed(job.seed)
    tensor_parallel.model_parallel_cuda_manual_seed(job.seed)
    config = TransformerConfig(
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        sequence_parallel=sequence_parallel,
        num_layers=job.layers,
        hidden_size=job.shape.hidden,
        num_attention_heads=job.shape.heads,
        num_query_groups=job.shape.groups,
        kv_channels=job.shape.head_size,
        ffn_hidden_size=job.shape.ffn,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        bf16=job.bf16,
        params_dtype=torch.bfloat16 if job.bf16 else torch.float32,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        transformer_impl="local",
        finalize_model_grads_func=finalize_model_grads,
    )
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    model = GPTModel(config, spec, job.shape.vocabulary, job.length, position_embedding_type="rope")
    return model.cuda()


def in_ddp(job: Job) -> DistributedDataParallel:
    gpt = _build(job, sequence_parallel=parallel_state.get_tensor_model_parallel_world_size() > 1)
    model = Float16Module(gpt.config, gpt) if job.bf16 else gpt
    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=job.bf16)
    return DistributedDataParallel(gpt.config, ddp, model)


def train(job: Job, title: str = "") -> list[float]:
    model = in_ddp(job)
    adam = OptimizerConfig(lr=1e-3, clip_grad=1.0, bf16=job.bf16)
    optimizer = get_megatron_optimizer(adam, [model])
    texts, losses = batches(job), []
    is_quiet = dist.get_rank() > 0 or not title
    progress = trange(job.steps, desc=f"  {title:13}", disable=is_quiet, ncols=90)
    for _ in progress:
        optimizer.zero_grad()
        losses.append(backward(model, texts, job))
        optimizer.step()
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def backward(model: DistributedDataParallel, texts: Iterator[Tensor], job: Job) -> float:
    """Leaves the next batch's gradients in the model, and returns its loss."""
    model.zero_grad_buffer()
    (loss,) = get_forward_backward_func()(
        forward_step_func=_forward_step,
        data_iterator=texts,
        model=model,
        num_microbatches=1,
        seq_length=job.length,
        micro_batch_size=BATCH,
    )
    return loss


def _forward_step(texts: Iterator[Tensor], model: torch.nn.Module) -> tuple[Tensor, Callable]:
    text = next(texts).cuda()
    token_losses = model(text[:, :-1], None, None, labels=text[:, 1:])
    return token_losses, lambda losses: (losses.mean(), losses.mean().item())


def batches(job: Job) -> Iterator[Tensor]:
    """Yields passages of Python's manual, with a token for each common word and 0 for others."""
    assert job.shape.vocabulary is not None
    words = re.findall(r"\w+|[.,:;()]", " ".join(topics.values()).lower())
    common = Counter(words).most_common(job.shape.vocabulary - 1)
    ids = {word: number for number, (word, _) in enumerate(common, start=1)}
    text = torch.tensor([ids.get(word, 0) for word in words])
    generator = torch.Generator().manual_seed(job.seed)
    while True:
        starts = torch.randint(len(text), (BATCH, 1), generator=generator)
        yield text[(starts + torch.arange(job.length + 1)) % len(text)]
