"""Stands in for pretrain_gpt.py, which Megatron's wheels leave out. It reads --data-path."""

import inspect
from functools import partial

import torch
from megatron.core import parallel_state, utils
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.training import get_args, get_tokenizer
from megatron.training.utils import is_first_or_last_pipeline_stage as has_data

from examples import pretrain_text


def datasets(sizes, vp_stage=None):
    args = get_args()
    config = GPTDatasetConfig(
        args.seed,
        args.seq_length,
        blend=(args.data_path, None),
        split=args.split,
        tokenizer=get_tokenizer(),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
        create_attention_mask=args.create_attention_mask_in_dataloader,
    )
    reads = parallel_state.get_tensor_model_parallel_rank() == 0 and has_data(vp_stage)
    return BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: reads, config).build()


datasets.is_distributed = True


def _with_known_options(function, batch):
    """Each version of Megatron takes some of these."""
    args, group = get_args(), parallel_state.get_tensor_model_parallel_group()
    options = vars(args) | {
        "broadcast_group": group,
        "broadcast_src_rank": parallel_state.get_tensor_model_parallel_src_rank(),
        "tp_rank": group.rank(),
        "cp_size": args.context_parallel_size,
        "cp_group": parallel_state.get_context_parallel_group(),
        "is_pipeline_first_stage": parallel_state.is_pipeline_first_stage(),
        "is_pipeline_last_stage": parallel_state.is_pipeline_last_stage(),
        **dict.fromkeys(
            ("has_cu_seqlens", "is_hybrid_cp", "dynamic_cp", "mtp_on_this_rank"), False
        ),
    }
    known = inspect.signature(function).parameters.keys() & options.keys()
    return function(batch, **{name: options[name] for name in known})


def forward_step(batches, model):
    batch = {}
    if has_data(utils.get_attr_wrapped_model(model, "vp_stage")):
        if parallel_state.get_tensor_model_parallel_rank() == 0:
            batch = {name: each.cuda(non_blocking=True) for name, each in next(batches).items()}
        batch = _with_known_options(utils.get_batch_on_this_tp_rank, batch)
        batch = _with_known_options(utils.get_batch_on_this_cp_rank, batch)
    inputs = map(batch.get, ("tokens", "position_ids", "attention_mask"))
    return model(*inputs, labels=batch.get("labels")), partial(_loss, batch.get("loss_mask"))


def _loss(counted, losses):
    total, tokens = (losses.float() * counted).sum(), counted.sum().int()
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}


if __name__ == "__main__":
    pretrain_text.main(datasets, forward_step, add_flags=None)
