"""Adds our flags to `megatron.training`, and makes the provisional decision from all flags."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace
from functools import partial
from typing import Any

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.backends.libraries import has_te
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.extras import Extras
from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layout import axes, record, refusals
from mindspeed_tp.layout.decision import Unaligned
from mindspeed_tp.layout.options import GATE, Options
from mindspeed_tp.layout.reasons import Reason
from mindspeed_tp_patches.engine import Call, patch, temporary
from mindspeed_tp_patches.policy import decisions
from mindspeed_tp_patches.policy.job import job
from mindspeed_tp_patches.policy.provisional import Provisional
from mindspeed_tp_patches.shards import stages
from mindspeed_tp_patches.stand_ins import absent
from mindspeed_tp_patches.training import elastic, model_flags
from mindspeed_tp_patches.training.saved_run import SavedRun

TRAINING = "megatron.training"
_UNEVEN_FILES = Reason(
    "per-rank files with uneven shards", axes.NONE, "convert those files to torch_dist"
)

_MINDSPEED_FLAGS = {
    "--unaligned-linear": "Use the unaligned layers even where all sizes divide.",
    **dict.fromkeys(
        ("--use-fused-rmsnorm", "--use-fused-swiglu", "--use-fused-rotary-pos-emb"),
        "Accepted for MindSpeed's scripts; the backend chooses its kernels by itself.",
    ),
}


class _AnyCount(int):
    """Passes Megatron's check that the experts divide, and is still logged as it was given."""

    def __mod__(self, ranks: int) -> int:
        return 0


@patch(f"{TRAINING}.arguments:add_megatron_arguments", reason="Adds MindSpeed's flags and ours.")
def add_flags(call: Call) -> argparse.ArgumentParser:
    parser = call()
    flags = parser.add_argument_group("mindspeed-tp")
    for flag, meaning in _MINDSPEED_FLAGS.items():
        flags.add_argument(flag, action="store_true", help=meaning)
    flags.add_argument(
        "--no-dist-ckpt-optim-fully-reshardable",
        action="store_true",
        help="On the unaligned layers, save the optimizer per rank, as stock does by default.",
    )
    Extras.add_flags(flags)
    return parser


@patch(
    f"{TRAINING}.arguments:validate_args",
    reason="The layers are chosen, or refused, before the vocabulary is padded.",
)
def validate(call: Call, args: argparse.Namespace) -> argparse.Namespace:
    elastic.require_agent()
    _adapt_to_device(args)
    absent.relax_options(args, absent.READ_FROM_FLAGS)
    stages.lay_out_flags(args)
    grouped = args.moe_grouped_gemm
    # For grouped experts, Megatron asks for a GPU's compute capability.
    args.moe_grouped_gemm &= current_backend().runs_nvidia_libraries
    args.num_experts = args.num_experts and _AnyCount(args.num_experts)
    # For qk_clip it demands TE, though our own attention records the logits too.
    hidden = {"qk_clip": False} if getattr(args, "qk_clip", False) and not has_te() else {}
    with temporary.attributes(args, **hidden):
        result = call()
    args.moe_grouped_gemm, args.num_experts = grouped, args.num_experts and int(args.num_experts)
    if "variable-seq-lengths" in job.of_mindspeed:  # Megatron has just turned it off.
        args.variable_seq_lengths = True
    config, ranks = _as_config(args), args.tensor_model_parallel_size
    absent.relax_options(config)
    job.options = Options.of_flags(args, has_te=has_te())
    job.vocabulary_multiple = args.make_vocab_size_divisible_by
    model_flags.copy_to_job(args)
    _adapt_to_checkpoint(args)
    # Where neither is known, the padding follows from the decision.
    vocabulary = getattr(args, "padded_vocab_size", None) or job.saved_vocabulary
    decision = _decide_provisionally(config, vocabulary, job.options)
    job.decision, job.resets_attention_mask = decision, args.reset_attention_mask
    job.provisional = Provisional(args, decisions.shape_of(config, ranks))
    if decision:  # Megatron sets some options up before the model.
        decisions.replace_settings(args, decision.replaced)
    _choose_core_attention(args, config)
    # Megatron's local checkpoints take per-rank formats only.
    is_local = args.non_persistent_ckpt_type == "local"
    if decision and not (is_local or getattr(args, "no_dist_ckpt_optim_fully_reshardable", False)):
        job.provisional.change_flag("dist_ckpt_optim_fully_reshardable", True)
    return result


def _decide_provisionally(
    config: Any, vocabulary: int | None, options: Options
) -> Unaligned | None:
    """Decides from the flags. Postpones a refusal that rests on sizes the model may not use."""
    decide = partial(
        decisions.decision_for,
        ranks=config.tensor_model_parallel_size,
        vocabulary=vocabulary,
        preferred=options.preferred,
    )
    try:
        return decide(config)
    except UnsupportedError:
        maybe_unused = frozenset({GATE, axes.FFN, axes.EXPERTS})
        if decide(config_with(config, sequence_parallel=False), unused=maybe_unused):
            raise
        return None


def _adapt_to_checkpoint(args: argparse.Namespace) -> None:
    """Takes the padded vocabulary from --load, and the unaligned layers if its files need them."""
    job.saved_vocabulary = job.vocabulary_of_same_tokenizer = None
    if (saved := SavedRun.find(args)) is None:
        return
    if saved.is_distributed and saved.has_tokenizer_of(args):
        job.vocabulary_of_same_tokenizer = saved.padded_vocabulary()
    if saved.is_resumed and not getattr(args, "padded_vocab_size", None):
        job.saved_vocabulary = saved.padded_vocabulary()
    ranks = args.tensor_model_parallel_size
    if job.options and record.needs_uneven_shards(saved.folder, ranks, saved.with_optimizer):
        job.options = replace(job.options, required=(*job.options.required, _UNEVEN_FILES))


def _choose_core_attention(args: argparse.Namespace, config: object) -> None:
    """Gives stock's layers our attention for flash attention, or for masks on middle stages."""
    chunks = args.pipeline_model_parallel_size * (args.virtual_pipeline_model_parallel_size or 1)
    needs_documents = args.reset_attention_mask and chunks > 2
    is_local = args.transformer_impl == "local" or not has_te()
    # In a CUDA graph of stock's layers, our attention would read the mask during the capture.
    is_eager = args.cuda_graph_impl == "none"
    can_fuse = is_local and is_eager and not any(refusals.refused_settings(config))
    job.fuses_attention = can_fuse and (args.use_flash_attn or needs_documents)

    warning = "mindspeed-tp WARNING: --reset-attention-mask has no effect"
    if args.reset_attention_mask and not args.create_attention_mask_in_dataloader:
        environment.warn_once_per_job(
            f"{warning} without the loader's mask. Leave out "
            "--no-create-attention-mask-in-dataloader."
        )
    elif needs_documents and not job.masks_have_documents:
        environment.warn_once_per_job(
            f"{warning} on middle pipeline stages with stock's layers. Add --unaligned-linear."
        )


def _adapt_to_device(args: argparse.Namespace) -> None:
    backend = current_backend()
    if backend.runs_nvidia_libraries:
        return
    needs_nvidia = args.log_straggler or (args.profile and not args.use_pytorch_profiler)
    if needs_nvidia and not backend.is_host:
        raise UnsupportedError(
            "--log-straggler, and --profile without --use-pytorch-profiler, need NVIDIA's tools "
            "and do not run on Ascend. Leave them out."
        )
    if not (getattr(args, "use_torch_fsdp2", False) or getattr(args, "use_megatron_fsdp", False)):
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron insists on it.


def _as_config(args: argparse.Namespace) -> argparse.Namespace:
    """Returns the flags under the names of Megatron's config, which cannot be built this early."""
    groups = args.num_query_groups if args.group_query_attention else args.num_attention_heads
    renamed = {
        "num_query_groups": groups,
        "num_moe_experts": args.num_experts,
        "gated_linear_unit": is_gated(args),
        **refusals.fields_from_flags(args),
    }
    return argparse.Namespace(**vars(args) | renamed)


def is_gated(config: object) -> bool:
    names = "gated_linear_unit", "swiglu", "quick_geglu"
    return any(getattr(config, name, False) for name in names)
