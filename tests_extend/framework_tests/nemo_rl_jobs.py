"""Drives NeMo RL's Megatron workers on a rank, as its `Policy` does through Ray."""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import destroy_num_microbatches_calculator
from megatron.core.rerun_state_machine import destroy_rerun_state_machine
from transformers import AutoTokenizer

from tests_extend.commons import forget_groups
from tests_extend.framework_tests.verl_jobs import LENGTHS, sequences

AXES = "pipeline_parallel", "data_parallel", "context_parallel", "tensor_parallel"
SETTINGS = "precision=float32 train_global_batch_size=4 train_micro_batch_size=2"
OF_MEGATRON = """train_iters=9 optimizer.bf16=false optimizer.use_precision_aware_optimizer=false
    optimizer.lr=1e-2 optimizer.adam_eps=1e-4 scheduler.lr_warmup_iters=0 freeze_moe_router=false
    moe_permute_fusion=false apply_rope_fusion=false attention_backend=auto"""


def recipe(role, folder, of_megatron, settings):
    """NeMo RL's own example for Megatron. Both arguments of settings are in Hydra's syntax."""
    import nemo_rl
    from nemo_rl.utils import config
    from omegaconf import OmegaConf

    config.register_omegaconf_resolvers()
    name = f"{'ppo' if role == 'value' else 'grpo'}_math_1B_megatron.yaml"
    loaded = config.load_config(Path(nemo_rl.__file__).parents[1] / "examples/configs" / name)
    words = [f"model_name={folder}", *SETTINGS.split(), *settings.split()]
    words += [f"megatron_cfg.{each}" for each in f"{OF_MEGATRON} {of_megatron}".split()]
    changed = config.parse_hydra_overrides(loaded, [f"++{role}.{each}" for each in words])
    return OmegaConf.to_container(changed, resolve=True)


def start(folder, output, of_megatron="", settings="", role="policy", **options):
    from nemo_rl.distributed.named_sharding import NamedSharding
    from nemo_rl.models.policy.workers.megatron_policy_worker import MegatronPolicyWorkerImpl
    from nemo_rl.models.value.workers.megatron_value_worker import MegatronValueWorkerImpl

    kind = MegatronValueWorkerImpl if role == "value" else MegatronPolicyWorkerImpl
    os.environ["NRL_MEGATRON_CHECKPOINT_DIR"] = str(output / "imported")
    config = recipe(role, folder, of_megatron, settings)
    sizes = config[role]["megatron_cfg"]
    pp, tp = (sizes[f"{axis}_model_parallel_size"] for axis in ("pipeline", "tensor"))
    ranks = numpy.arange(dist.get_world_size()).reshape(pp, -1, sizes["context_parallel_size"], tp)
    module = sys.modules[kind.__module__]
    destroy_num_microbatches_calculator()
    destroy_rerun_state_machine()
    with (
        mock.patch("ray.get_gpu_ids", lambda: [torch.cuda.current_device()]),  # It would start Ray.
        mock.patch.object(module, "setup_distributed", forget_groups),  # These ranks stay.
    ):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        sharding = NamedSharding(ranks, list(AXES))
        worker = kind(config[role], tokenizer, worker_sharding_annotations=sharding, **options)
    return worker, config


def batch(worker, **columns):
    """This replica's part of four sequences. Each of `columns` is `[4, tokens]`."""
    from nemo_rl.distributed.batched_data_dict import BatchedDataDict

    config, lengths = worker.cfg, torch.tensor(LENGTHS)
    multiple = config["make_sequence_length_divisible_by"]
    width = -(-max(LENGTHS) // multiple) * multiple
    drawn = sequences(worker.megatron_cfg.model.vocab_size)
    columns["input_ids"] = torch.nn.utils.rnn.pad_sequence(drawn, batch_first=True)
    columns["token_mask"] = (torch.arange(width) < lengths[:, None]).float()
    columns = {name: F.pad(each, (0, width - each.size(1))) for name, each in columns.items()}
    whole = BatchedDataDict(columns, input_lengths=lengths, sample_mask=torch.ones(4))
    whole["number"] = torch.arange(4)
    packing = {
        "algorithm": "modified_first_fit_decreasing",
        "input_key": "input_ids",
        "input_lengths_key": "input_lengths",
        "sequence_length_pad_multiple": multiple,
        "max_tokens_per_microbatch": 24,
    }
    if config["sequence_packing"]["enabled"]:
        parts, _ = whole.shard_by_batch_size(worker.dp_size, 4, sequence_packing_args=packing)
    else:
        parts = whole.shard_by_batch_size(worker.dp_size, 4)
    return parts[parallel_state.get_data_parallel_rank()]


def by_sequence(data, rows):
    return {n: row[1 : LENGTHS[n]] for n, row in zip(data["number"].tolist(), rows, strict=True)}


def grpo_step(worker, config):
    from nemo_rl.algorithms.loss.loss_functions import ClippedPGLossConfig, ClippedPGLossFn

    data = batch(worker, advantages=torch.tensor([[1.0], [-0.5], [0.25], [-1.0]]).expand(4, 13))
    worker.prepare_for_lp_inference()
    data["prev_logprobs"] = data["generation_logprobs"] = worker.get_logprobs(data=data)["logprobs"]
    reference = worker.get_reference_policy_logprobs(data=data)["reference_logprobs"]
    data["reference_policy_logprobs"] = reference
    worker.prepare_for_training()
    result = worker.train(data, ClippedPGLossFn(ClippedPGLossConfig(**config["loss_fn"])))
    return by_sequence(data, reference), result["grad_norm"].item()


def for_rollout(worker):
    """What each way to a rollout engine sends."""
    worker.disable_forward_pre_hook()  # It gathers the replicas' parts of the last step.
    described = worker.prepare_refit_info()
    weights = {n: each.cpu().clone() for n, each in worker._iter_params_with_optional_kv_scales()}
    assert described == {name: (each.shape, each.dtype) for name, each in weights.items()}
    return weights


def two_steps(folder, output, of_megatron, settings, resume=None):
    """Returns the reference's log-probabilities, the gradients' norms and the final weights."""
    paths = {"weights_path": str(resume), "optimizer_path": str(resume)} if resume else {}
    worker, config = start(folder, output, of_megatron, settings, **paths)
    steps = []
    if not resume:
        steps.append(grpo_step(worker, config))
        worker.save_checkpoint(*[str(output / "saved")] * 2)
    steps.append(grpo_step(worker, config))
    return steps[-1][0], [norm for _, norm in steps], for_rollout(worker)
