"""Megatron-Bridge's own training loop, on a rank."""

from dataclasses import dataclass, field

import torch
from megatron.core.transformer.enums import AttnBackend

from tests_extend.commons import forget_groups, set_random_seed
from tests_extend.framework_tests import models


@dataclass
class Trained:
    #: The loss and the gradients' norm of each step.
    steps: list = field(default_factory=list)
    logits: torch.Tensor | None = None


def _provider(bridge, load_weights, tp=1, pp=1, **options):
    provider = bridge.to_megatron_provider(load_weights=load_weights)
    settings = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "sequence_parallel": tp > 1,
        "seq_length": 13,
        "params_dtype": torch.float32,
        "pipeline_dtype": torch.float32,
        "bf16": False,
        "fp16": False,
        "perform_initialization": False,
        "moe_permute_fusion": False,  # a Triton kernel
        "attention_backend": AttnBackend.auto,  # Some families ask for flash attention.
    }
    for name, value in (settings | options).items():
        setattr(provider, name, value)
    return provider


def load(folder, **options):
    from megatron.bridge import AutoBridge

    forget_groups()
    bridge = AutoBridge.from_hf_pretrained(folder)
    provider = _provider(bridge, True, **options)
    provider.finalize()
    provider.initialize_model_parallel(seed=0)
    return bridge, provider.provide_distributed_model(wrap_with_ddp=False)


def round_trip(folder, output, options):
    bridge, chunks = load(folder, **options)
    bridge.save_hf_pretrained(chunks, output, show_progress=False)
    return models.megatron_logits(chunks[0])


def _without_loss_mask(model, args, options):
    options.pop("loss_mask", None)


def finetune(folder, output, options, lora_rank=None, resume=None, **of_lora):
    """Saves checkpoints, and leaves `output/hf` and, for LoRA, `output/adapter`."""
    from megatron.bridge import AutoBridge
    from megatron.bridge.peft.lora import LoRA
    from megatron.bridge.training import config as c
    from megatron.bridge.training.callbacks import Callback
    from megatron.bridge.training.finetune import finetune
    from megatron.bridge.training.gpt_step import forward_step
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
    from megatron.core.utils import unwrap_model

    forget_groups()
    MockGPTLowLevelDataset.size = 100  # documents
    bridge, trained = AutoBridge.from_hf_pretrained(folder), Trained()

    class SeededLoRA(LoRA):
        def __call__(self, *args, **kwargs):
            set_random_seed(0)  # Building a model moves the streams by amounts that depend on TP.
            return super().__call__(*args, **kwargs)

    lora = lora_rank and SeededLoRA(dim=lora_rank, alpha=2 * lora_rank, **of_lora)

    class Watch(Callback):
        def on_train_start(self, context):
            model = unwrap_model(context.model[0])
            if type(model).__name__ == "FalconH1Model":  # It rejects this argument of `gpt_step`.
                model.register_forward_pre_hook(_without_loss_mask, with_kwargs=True)

        def on_train_step_end(self, context):
            if context.loss_dict:
                trained.steps.append((context.loss_dict["lm loss"].item(), context.grad_norm))

        def on_train_end(self, context):
            # An adapter on the output layer does not follow `runtime_gather_output`.
            if "output_layer" not in of_lora.get("target_modules", ()):
                trained.logits = models.megatron_logits(unwrap_model(context.model[0]))
            bridge.save_hf_pretrained(context.model, output / "hf", show_progress=False)
            if lora:
                bridge.save_hf_adapter(context.model, output / "adapter", lora, show_progress=False)

    provider = _provider(bridge, False, **options)
    job = c.ConfigContainer(
        model=provider,
        train=c.TrainingConfig(train_iters=3, global_batch_size=4, micro_batch_size=2),
        validation=c.ValidationConfig(eval_interval=9, eval_iters=0),
        optimizer=c.OptimizerConfig(
            lr=1e-2, min_lr=0.0, adam_eps=1e-4, use_distributed_optimizer=True
        ),
        scheduler=c.SchedulerConfig(
            lr_decay_style="constant", start_weight_decay=0.0, end_weight_decay=0.0
        ),
        ddp=c.DistributedDataParallelConfig(use_distributed_optimizer=True),
        dataset=c.MockGPTDatasetConfig(
            seq_length=13,
            random_seed=1,
            reset_attention_mask=False,
            reset_position_ids=False,
            eod_mask_loss=False,
            dataloader_type="single",
            num_workers=0,
            pin_memory=False,
            persistent_workers=False,
        ),
        logger=c.LoggerConfig(log_interval=1),
        tokenizer=c.TokenizerConfig(
            tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder)
        ),
        checkpoint=c.CheckpointConfig(
            pretrained_checkpoint=str(folder),
            save=str(output / "checkpoints"),
            save_interval=2,
            load=resume and str(resume / "checkpoints"),
            ckpt_step=resume and 2,
        ),
        peft=lora,
    )
    finetune(job, forward_step, callbacks=[Watch()])
    return trained
