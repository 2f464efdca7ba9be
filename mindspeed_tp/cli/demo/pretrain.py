"""The script of `demo --elastic`. It takes the few of `megatron.training`'s flags that it needs.

That package is missing from the Megatron for Python 3.10 and 3.11.
"""

from __future__ import annotations

import argparse
import os
import signal
from itertools import islice
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from mindspeed_tp.cli.demo import training
from mindspeed_tp.cli.demo.job import Job
from mindspeed_tp.cli.elastic.command_line import TRACKER
from mindspeed_tp.layout import ModelShape

_NUMBERS = """hidden-size num-attention-heads num-query-groups kv-channels ffn-hidden-size
    padded-vocab-size num-layers seq-length train-iters save-interval tensor-model-parallel-size
    fail-at"""


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in _NUMBERS.split():
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--save", type=Path)
    parser.add_argument("--load", type=Path)
    flags, _ = parser.parse_known_args()
    attention = flags.num_attention_heads, flags.num_query_groups, flags.kv_channels
    shape = ModelShape(
        flags.hidden_size, *attention, flags.ffn_hidden_size, True, flags.padded_vocab_size
    )
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(flags.tensor_model_parallel_size)
    _train(Job(shape, flags.num_layers, flags.seq_length, flags.train_iters), flags)
    dist.destroy_process_group()


def _train(job: Job, flags: argparse.Namespace) -> None:
    model = training.in_ddp(job)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, clip_grad=1.0), [model])
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}

    def state(is_loading: bool) -> dict[str, Any]:
        weights = {"model": model.module.sharded_state_dict(metadata=metadata)}
        return weights | {"optimizer": optimizer.sharded_state_dict(weights, is_loading)}

    done = int((flags.load / TRACKER).read_text()) if flags.load else 0
    if done:
        loaded = dist_checkpointing.load(state(True), str(flags.load / f"iter_{done:07d}"))
        model.module.load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optimizer"])
    texts = islice(training.batches(job), done, None)
    for step in range(done + 1, job.steps + 1):
        if step == flags.fail_at and not flags.load and dist.get_rank() == 1:
            (flags.save / "broken-1").touch()  # The demo's check of device 1 then fails.
            print(f"  step {step}: device 1 dies", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss = training.backward(model, texts, job)
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"  step {step} on {dist.get_world_size()} devices: loss {loss!r}", flush=True)
        if step % flags.save_interval == 0 and step < job.steps:
            (folder := flags.save / f"iter_{step:07d}").mkdir(exist_ok=True)
            dist_checkpointing.save(state(False), str(folder))
            if dist.get_rank() == 0:
                (flags.save / TRACKER).write_text(str(step))


if __name__ == "__main__":
    main()
