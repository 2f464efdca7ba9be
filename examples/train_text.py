"""Trains a GPT on the bytes of a text file, with megatron.core alone: train_text.py FILE [STEPS]

This is a script as one would write it for CUDA. Its first import is the only addition.
"""

import mindspeed_tp.megatron_adaptor  # noqa: F401  # isort: skip

import os
import sys
from pathlib import Path

import torch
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
from megatron.core.transformer.transformer_config import TransformerConfig

LENGTH, BATCH = 63, 4
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 40

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
device = torch.device("cuda", torch.cuda.current_device())
torch.distributed.init_process_group("nccl", device_id=device)
ranks = torch.distributed.get_world_size()
parallel_state.initialize_model_parallel(ranks)
torch.manual_seed(1)
tensor_parallel.model_parallel_cuda_manual_seed(1)

config = TransformerConfig(
    num_layers=2,
    hidden_size=63,
    num_attention_heads=9,
    num_query_groups=3,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    use_cpu_initialization=True,
    tensor_model_parallel_size=ranks,
    sequence_parallel=ranks > 1,
    finalize_model_grads_func=finalize_model_grads,
)
gpt = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=256, max_sequence_length=LENGTH)
model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt.cuda())
optimizer = get_megatron_optimizer(OptimizerConfig(lr=3e-3), [model])
corpus = torch.tensor(list(Path(sys.argv[1]).read_bytes()), device="cuda")


def forward_step(_, model):
    starts = torch.randint(len(corpus) - LENGTH, (BATCH, 1))
    text = corpus[(starts + torch.arange(LENGTH + 1)).cuda()]
    positions = torch.arange(LENGTH, device=device).expand(BATCH, -1)
    losses = model(text[:, :-1], positions, None, labels=text[:, 1:])
    return losses, lambda losses: (losses.mean(), losses.mean().item())


for step in range(1, STEPS + 1):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    (loss,) = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=model,
        num_microbatches=1,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
    )
    optimizer.step()
    torch.cuda.synchronize()
    if torch.distributed.get_rank() == 0:
        print(f"step {step} loss {loss:.6f}")
torch.distributed.barrier(device_ids=[torch.cuda.current_device()])
torch.distributed.destroy_process_group()
