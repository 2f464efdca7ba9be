"""A user's program that saves or resumes under TE's spec, at TP 2 x DP 2 on the CPU.

It takes only the adaptor from mindspeed-tp, and so runs on every release. For each job it writes
the state by name, to `saved` or `resumed`, and the losses of the next two steps.
"""

import mindspeed_tp.megatron_adaptor  # noqa: F401

# isort: split
import gc
import json
import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import wrapt
from megatron.core import dist_checkpointing, distributed, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

COMMON = {
    "num_layers": 2,
    "hidden_size": 37,
    "num_attention_heads": 9,
    "kv_channels": 8,
    "ffn_hidden_size": 53,
    "qk_layernorm": True,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "init_method_std": 0.2,
    "tensor_model_parallel_size": 2,
    "sequence_parallel": True,
}
MODELS = {
    "dense": {"num_query_groups": 3},
    "even-logits": {"num_query_groups": 3},
    "few-tokens": {"num_query_groups": 3},
    # All its shards are equal, so its buffers keep their size.
    "dividing": {"num_attention_heads": 8, "hidden_size": 64, "ffn_hidden_size": 64},
    "latent-experts": {
        "q_lora_rank": 11,
        "kv_lora_rank": 9,
        "qk_head_dim": 6,
        "qk_pos_emb_head_dim": 4,
        "v_head_dim": 5,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "num_moe_experts": 4,
        "moe_ffn_hidden_size": 19,
        "moe_layer_freq": [0, 1],
        "moe_grouped_gemm": True,
        "moe_token_dispatcher_type": "alltoall",
    },
}
# With 7 tokens, the second rank has no row today.
TOKENS = {"dividing": 96, "few-tokens": 7, "even-logits": 103}
#: `torch` has the files of `--ckpt-format torch`; the others are distributed checkpoints. `mixed`
#: takes its weights from one of those, and its optimizer from each rank's file. `adamw` has
#: torch's own optimizer in each rank's file.
PLAIN = ("torch", "torch-bf16", "torch_dist", "mixed")
SHARDED = ("torch-sharded", "dp_reshardable", "fully_reshardable")


class Job:
    def __init__(self, name, folder, seed):
        model, self.format = name.split("/")
        self.folder, half = folder / name, self.format.endswith("bf16")
        os.environ["MINDSPEED_TP_EVEN_LOGITS"] = str(int(model == "even-logits"))  # for 0.2.0
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        kind = MLATransformerConfig if "latent" in model else TransformerConfig
        precision = {"bf16": half, "params_dtype": torch.bfloat16 if half else torch.float32}
        config = kind(**COMMON | MODELS[model] | precision)
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=True)
        options = {"position_embedding_type": "rope", "share_embeddings_and_output_weights": True}
        self.gpt = GPTModel(config, spec, TOKENS.get(model, 101), 13, **options)
        sharded = {"use_distributed_optimizer": self.format in SHARDED}
        ddp = distributed.DistributedDataParallelConfig(
            **sharded, grad_reduce_in_fp32=True, overlap_grad_reduce=True, bucket_size=3000
        )
        wrapped = Float16Module(config, self.gpt) if half else self.gpt
        self.model = distributed.DistributedDataParallel(config, ddp, wrapped)
        settings = OptimizerConfig(lr=1e-2, adam_eps=1e-4, **sharded, **precision)
        if self.format == "adamw":
            groups = [[p for p in self.gpt.parameters() if p.dim() == dim] for dim in (1, 2)]
            self.optimizer = torch.optim.AdamW(
                [{"params": each} for each in groups], 1e-2, eps=1e-4
            )
        else:
            self.optimizer = get_megatron_optimizer(settings, [self.model])

    def step(self, number):
        seed = 10 * number + parallel_state.get_data_parallel_rank()
        text = torch.randint(96, (2, 14), generator=torch.Generator().manual_seed(seed))
        text %= self.gpt.vocab_size
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        loss = self.model(text[:, :-1], None, None, labels=text[:, 1:]).mean()
        loss.backward()
        distributed.finalize_model_grads([self.model])
        for parameter in self.gpt.parameters() if self.format == "adamw" else ():
            parameter.grad = parameter.main_grad
        self.optimizer.step()
        return loss.item()

    def described(self, optimizer_format, is_loading=False):
        metadata = {
            "distrib_optim_sharding_type": optimizer_format,
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }
        state = {"model": self.gpt.sharded_state_dict(metadata=metadata)}
        optimizer = self.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)
        return state | {"optimizer": optimizer}

    def save_distributed(self, name, optimizer_format="fully_reshardable"):
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        if self.format != "adamw":
            dist_checkpointing.save(self.described(optimizer_format), str(self.folder / name))

    def own_file(self, name):
        return self.folder / f"{name}_{parallel_state.get_tensor_model_parallel_rank()}.pt"

    def save(self):
        self.save_distributed("saved")
        if self.format == "dp_reshardable":
            self.save_distributed("per_rank", self.format)
        elif self.format == "torch-sharded":
            self.optimizer.save_parameter_state(self.own_file("distrib_optim"))
        if parallel_state.get_data_parallel_rank() == 0:
            state = {"model": self.gpt.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(state, self.own_file("model_optim"))

    def resume(self):
        if self.format in ("torch", "torch-bf16", "torch-sharded", "adamw"):
            state = torch.load(self.own_file("model_optim"), weights_only=False)
        else:
            folder = self.folder / ("per_rank" if self.format == "dp_reshardable" else "saved")
            state = dist_checkpointing.load(self.described(self.format, True), str(folder))
        if self.format == "mixed":
            own = torch.load(self.own_file("model_optim"), weights_only=False)
            state["optimizer"] = own["optimizer"]
        self.gpt.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.format == "torch-sharded":
            self.optimizer.load_parameter_state(self.own_file("distrib_optim"))
        self.save_distributed("resumed")


def fork_the_queue(writer):
    """Megatron would spawn this process, which takes longer than the jobs."""
    writer._results_queue = multiprocessing.get_context("fork").Manager().Queue()


def main(rank, action, folder, names):
    gc.freeze()  # Each save collects garbage, which would walk all imported objects.
    torch.set_num_threads(1)
    writer = "megatron.core.dist_checkpointing.strategies.filesystem_async"
    wrapt.register_post_import_hook(fork_the_queue, writer)
    dist.init_process_group("gloo", f"file://{folder}/store_{action}", rank=rank, world_size=4)
    parallel_state.initialize_model_parallel(2)
    for name in names:
        job = Job(name, folder, seed=len(action))
        if action == "save":
            job.step(0), job.step(1), job.save()
        else:
            job.resume()
        losses = [job.step(2), job.step(3)]
        if rank == 0:
            (job.folder / f"{action}.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    arguments = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
    torch.multiprocessing.start_processes(main, arguments, nprocs=4, start_method="fork")
