"""Megatron-Bridge's own pretraining recipes, with only their sizes changed."""

import os
import re
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from unittest import mock

import pytest
from megatron.core.utils import unwrap_model

from mindspeed_tp.environment import warn_without_repeating
from mindspeed_tp.layers.state import decision_of
from tests_extend.commons import forget_groups
from tests_extend.harness import cuda_graphs
from tests_extend.harness.logs import logged_lines
from tests_extend.harness.ranks import run_on

pytestmark = pytest.mark.megatron_bridge
IMPORTED_ONCE = ["megatron.bridge.training.pretrain", "megatron.bridge.training.gpt_step"]
PACKAGE = "megatron.bridge.recipes"


def resized(module, name, folder):
    from megatron.bridge import AutoBridge
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset

    MockGPTLowLevelDataset.size = 100  # documents
    # The package's own code imports all recipes, and so the data loaders for images.
    sys.modules.setdefault(PACKAGE, module_from_spec(find_spec(PACKAGE)))
    small = AutoBridge.from_hf_pretrained(folder)
    with mock.patch.object(AutoBridge, "from_hf_pretrained", return_value=small):
        job = getattr(import_module(f"{PACKAGE}.{module}"), f"{name}_config")()
    if job.tokenizer.tokenizer_model:
        job.tokenizer.tokenizer_model = str(folder)
    else:
        job.tokenizer.vocab_size = job.model.vocab_size
    job.model.tensor_model_parallel_size, job.model.pipeline_model_parallel_size = 3, 1
    if job.model.num_moe_experts:
        job.model.expert_model_parallel_size, job.model.sequence_parallel = 2, True
    else:
        job.optimizer.lr = 1e-2  # The recipe's would hardly move so small a model.
    job.model.seq_length = job.dataset.seq_length = 32
    job.train.train_iters, job.train.global_batch_size, job.train.micro_batch_size = 5, 2, 1
    job.scheduler.lr_warmup_iters = 1
    job.dataset.num_workers, job.dataset.persistent_workers = 0, False
    job.validation.eval_iters, job.logger.log_interval = 0, 1
    # These are Triton's kernels. No refusal names them.
    job.model.moe_permute_fusion = job.model.cross_entropy_loss_fusion = False
    if "gb200" in name:  # The stand-ins have no attention in MXFP8, and no graph-safe generator.
        job.mixed_precision.fp8_dot_product_attention = False
        job.model.recompute_granularity = None
    return job


def pretrain(module, name, folder, output):
    """Returns each step's loss, the model's uneven axes, and what the plugin has logged."""
    from megatron.bridge.training.callbacks import Callback
    from megatron.bridge.training.gpt_step import forward_step
    from megatron.bridge.training.pretrain import pretrain

    forget_groups()
    warn_without_repeating.cache_clear()
    os.chdir(output)
    os.environ["MINDSPEED_TP_COLLECTIVES"] = "padded"  # as on NCCL
    losses, uneven = [], set()

    class Watch(Callback):
        def on_train_start(self, context):
            model = unwrap_model(context.model[0])
            uneven.update(decision_of(model).layout.uneven if decision_of(model) else ())

        def on_train_step_end(self, context):
            losses.append(context.loss_dict["lm loss"].item())

    with logged_lines() as lines, cuda_graphs.stand_in():
        pretrain(resized(module, name, folder), forward_step, callbacks=[Watch()])
    return losses, uneven, lines


OVERLAP, ALLTOALL = "tp_comm_overlap=False", "moe_token_dispatcher_type='alltoall'"
REPLACED = {
    "8gpu_h100_bf16": [],
    "16gpu_h100_bf16": [OVERLAP, ALLTOALL],
    "8gpu_gb200_fp8mx": [OVERLAP, "moe_use_grouped_tensor=False", ALLTOALL],
}


@pytest.mark.parametrize("name", REPLACED)
def test_qwen3_30b_trains_at_tp_3(name, tiny, tmp_path):
    """CUDA graphs take over in the fourth step. Other tests have each option's parity."""
    recipe = f"qwen.{name.split('_')[1]}.qwen3_moe", f"qwen3_30b_a3b_pretrain_{name}"
    losses, uneven, lines = run_on(6, pretrain, *recipe, tiny("moe for FP8"), tmp_path)[0]
    assert "heads" in uneven
    assert len(losses) == 5 and losses[-1] < losses[0] - 0.05
    assert re.findall(r"mindspeed-tp sets (\S+), which", "\n".join(lines)) == REPLACED[name]


def test_qwen2_5_7b_trains_at_tp_3(tiny, tmp_path):
    recipe = "qwen.h100.qwen2", "qwen25_7b_pretrain_2gpu_h100_bf16"
    losses, uneven, _ = run_on(3, pretrain, *recipe, tiny("qwen2"), tmp_path)[0]
    assert "heads" in uneven
    assert len(losses) == 5 and losses[-1] < losses[0] - 0.05
