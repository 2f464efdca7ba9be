"""What ms-swift's `megatron` command runs on each rank, here on ranks that outlive the job."""

import gc
import json
import os
from unittest import mock

import torch
import torch.distributed as dist

from tests_extend.commons import forget_groups
from tests_extend.framework_tests import models
from tests_extend.harness.ranks import run_on

# A worker that prepares data would crash if it collected the process groups of an earlier job.
os.register_at_fork(after_in_child=gc.freeze)

USUAL = {
    "template": "chatml",
    "check_model": False,  # It would ask ModelScope.
    "torch_dtype": "float32",
    "fp16": False,
    "bf16": False,
    "attention_backend": "auto",
}
TRAINING = {
    "micro_batch_size": 2,
    "global_batch_size": 4,
    "train_iters": 3,
    "lr": 1e-2,
    "adam_eps": 1e-4,  # else Adam blows up the rounding noise of gradients that are zero
    "cross_entropy_loss_fusion": False,  # On one rank it rounds float32 gradients to bf16.
    "logging_steps": 1,
    "add_version": False,
    "lora_rank": 3,
    "lora_dropout": 0,
    "dataloader_num_workers": 0,
    "dataloader_pin_memory": False,
    "load_from_cache_file": False,
    "dataloader_multiprocessing_context": "fork",  # A spawned packer imports all of ms-swift.
}


def write_chats(file, prefix="", **more):
    """`more` has other columns, as functions of the chat's number."""
    rows = (
        {
            "messages": [
                {"role": "user", "content": f"{prefix}Count to {n}."},
                {"role": "assistant", "content": " ".join(map(str, range(1, n + 1)))},
            ],
            **{name: column(n) for name, column in more.items()},
        }
        for n in range(1, 25)
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def as_flags(options):
    words = []
    for name, value in options.items():
        words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def with_model_type(options):
    """ms-swift knows several types for Qwen3's class."""
    config = options.get("model") and json.loads((options["model"] / "config.json").read_text())
    return options | ({"model_type": config["model_type"]} if config else {})


def logged(folder):
    lines = map(json.loads, (folder / "logging.jsonl").read_text().splitlines())
    return [(line["loss"], line["grad_norm"]) for line in lines if "grad_norm" in line]


def sft(folder, tp=1, pp=1, dp=1, cp=1, **options):
    """Returns the logits of the model in memory after the last step, and what was logged.

    With an `rlhf_type` the command is `megatron rlhf`.
    """
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    sizes |= {"sequence_parallel": tp > 1, "context_parallel_size": cp, "output_dir": folder}
    flags = as_flags(USUAL | TRAINING | sizes | with_model_type(options))
    results = run_on(tp * pp * dp * cp, _train, flags, timeout=400)
    return results[-1], logged(folder)


def export(folder, tp, **options):
    sizes = {"tensor_model_parallel_size": tp, "sequence_parallel": tp > 1, "output_dir": folder}
    run_on(tp, _export, as_flags(USUAL | sizes | with_model_type(options)), timeout=400)
    return folder


def _forget_groups():
    from mcore_bridge.bridge import gpt_bridge

    forget_groups()
    gpt_bridge.EP_PP_GROUP = None  # It keeps that one for the life of the process.


def _train(flags):
    from swift.megatron.pipelines.train.rlhf import MegatronRLHF
    from swift.megatron.pipelines.train.sft import MegatronSft
    from swift.template.templates import qwen

    command = MegatronRLHF if "--rlhf_type" in flags else MegatronSft
    trainers, prepare = [], command.prepare_trainer

    def keep(self):
        trainers.append(prepare(self))
        return trainers[0]

    for template in (qwen.Qwen2VLTemplate, qwen.Qwen3_5Template):  # They name the published ids.
        template.image_token_id = models.PICTURE_IDS["image_token_id"]
    _forget_groups()
    with (
        mock.patch.object(command, "prepare_trainer", keep),
        mock.patch.object(dist, "destroy_process_group"),
        mock.patch("swift.megatron.pipelines.train.sft.plot_images"),  # slower than the steps
    ):
        command(flags).main()
    model = trainers[0].unwrapped_models[0]
    model.config.mlp_padding_free = False  # It needs a mask.
    gives_logits = model.config.context_parallel_size == 1 and model.config.task_type == "causal_lm"
    return models.megatron_logits(model) if gives_logits else None


def _export(flags):
    from swift.megatron import megatron_export_main

    _forget_groups()
    with mock.patch.object(dist, "destroy_process_group"), torch.no_grad():
        megatron_export_main(flags)


def build(folder, **options):
    """On each rank, as `megatron export` starts."""
    from swift.megatron.model import get_mcore_model
    from swift.megatron.pipelines.export.export import MegatronExport
    from swift.pipelines import prepare_model_template

    _forget_groups()
    ranks = dist.get_world_size()
    options |= {"model": folder, "tensor_model_parallel_size": ranks, "to_mcore": True}
    arguments = MegatronExport(as_flags(USUAL | with_model_type(options))).args
    _, template = prepare_model_template(arguments, load_model=False)
    return get_mcore_model(arguments, template.processor.model_info.config)
