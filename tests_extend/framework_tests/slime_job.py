"""One rank of slime's own actor, on made-up rollouts. It takes slime's flags, and starts no Ray.

Each rank leaves what it has computed in `<--save>/rank-<n>.pt`.
"""

import os
from functools import partialmethod
from pathlib import Path

import torch
from megatron.core import parallel_state
from slime.backends.megatron_utils.actor import MegatronTrainRayActor
from slime.backends.megatron_utils.data import get_data_iterator
from slime.backends.megatron_utils.update_weight.hf_weight_iterator_direct import (
    HfWeightIteratorDirect,
)
from slime.observability.timer import Timer
from slime.utils.accelerator import set_accelerator
from slime.utils.accelerator.cuda import CUDAAccelerator
from slime.utils.arguments import parse_args
from slime.utils.dp_schedule import build_dp_schedule
from slime.utils.reloadable_process_group import ReloadableProcessGroup

from mindspeed_tp.backends import current_backend
from tests_extend.framework_tests.verl_jobs import sequences

PROMPT = 2


class Host(CUDAAccelerator):
    """slime's interface for another device. The plugin leads CUDA's calls to the CPU."""

    def is_available(self):
        return True

    def ipc_collect(self):
        pass


# slime is written for torch 2.11, and its groups do not pass on the methods that 2.13 has added.
for name in ("all_gather_single", "reduce_scatter_single"):
    for method in (name, f"{name}_coalesced"):
        setattr(ReloadableProcessGroup, method, partialmethod(ReloadableProcessGroup._fwd, method))


def rollout(actor):
    """This rank's part of four samples, as slime's rollout manager hands it out."""
    tokens = sequences(actor.args.vocab_size)
    lengths, rewards = [len(each) for each in tokens], [1.0, -0.5, 0.25, -1.0]
    partitions, batches, counts, sizes = build_dp_schedule(
        actor.args,
        actor.train_parallel_config,
        lengths,
        global_batch_size=4,
        rollout_indices=[0, 1, 2, 3],
    )
    rank = parallel_state.get_data_parallel_rank()
    own, Timer().seq_lens = partitions[rank], lengths
    responses = [lengths[n] - PROMPT for n in own]
    return {
        "partition": own,
        "tokens": [tokens[n].cuda() for n in own],
        "total_lengths": [lengths[n] for n in own],
        "response_lengths": responses,
        "loss_masks": [torch.ones(each, dtype=torch.int).cuda() for each in responses],
        "rollout_mask_sums": torch.tensor(responses).float().cuda(),
        "rollout_log_probs": [torch.zeros(each).cuda() for each in responses],
        "rewards": [rewards[n] for n in own],
        "global_batch_sizes": sizes,
        "num_microbatches": counts,
        "micro_batch_indices": batches[rank],
    }


def for_rollout(actor):
    """The weights as an engine on the same devices gets them, and as one on others does."""
    updater = actor.weight_updater
    direct = HfWeightIteratorDirect(actor.args, actor.model, updater.model_name, None)
    chunks = direct.get_hf_weight_chunks(actor.weights_backuper.get("actor"))
    colocated = [(name, weight.cpu().clone()) for chunk in chunks for name, weight in chunk]
    updater._is_pp_src_rank = True  # Connecting to an engine would set it on one rank of a stage.
    chunks = *updater._iter_non_expert_chunks(), *updater._iter_expert_chunks()
    return colocated, [(name, weight.cpu()) for chunk in chunks for name, weight in chunk]


def main():
    if current_backend().is_host:
        set_accelerator(Host())
    args = parse_args()
    args.bf16, args.params_dtype = False, torch.float32  # bf16 would hide a small fault.
    actor = object.__new__(MegatronTrainRayActor)  # Its constructor asks Ray for a device.
    first = actor.init(args, "actor")
    data = rollout(actor)
    computed = actor.compute_log_prob(get_data_iterator(data), data["num_microbatches"])
    log_probs = dict(zip(data["partition"], computed.get("log_probs", ()), strict=False))
    for step in range(first if args.start_rollout_id is None else 0, args.num_rollout):
        actor.train_actor(step, rollout(actor))
        if step == 0:
            actor.save_model(step, force_sync=True)
    results = for_rollout(actor), log_probs
    torch.save(results, Path(args.save, f"rank-{os.environ['RANK']}.pt"))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
