"""A training script as one would write it for CUDA. Its first import is the only addition."""

import mindspeed_tp.megatron_adaptor  # noqa: F401  # isort: skip

import os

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
gpt = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=101, max_sequence_length=15)
model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt.cuda())
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2), [model])
text = torch.randint(101, (2, 16), device="cuda")


def forward_step(_, model):
    positions = torch.arange(15, device=device).expand(2, -1)
    losses = model(text[:, :-1], positions, None, labels=text[:, 1:])
    return losses, lambda losses: (losses.mean(), losses.mean().item())


for _ in range(4):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    (loss,) = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=model,
        num_microbatches=1,
        seq_length=15,
        micro_batch_size=2,
    )
    optimizer.step()
    torch.cuda.synchronize()
    if torch.distributed.get_rank() == 0:
        print(f"loss {loss}")
torch.distributed.barrier(device_ids=[torch.cuda.current_device()])
torch.distributed.destroy_process_group()
