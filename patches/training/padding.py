"""Pads the vocabulary independently of the TP size, since the padding rows enter the softmax.

A resumed run keeps the checkpoint's. A new run on the unaligned layers pads as one rank does.
"""

from __future__ import annotations

from argparse import Namespace

from mindspeed_tp.layers.sharded import config_with
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.policy.job import job

REASON = "Padding to a multiple of the TP size would make the model depend on that size."


@patch(
    "megatron.training.tokenizer.tokenizer:_vocab_size_with_padding",
    releases=versions.TOKENIZER_IS_IN_TRAINING,
    reason=REASON,
)
@patch(
    "megatron.core.tokenizers.utils.build_tokenizer:vocab_size_with_padding",
    releases=versions.TOKENIZER_IS_IN_CORE,
    reason=REASON,
)
@patch(
    "megatron.training.vocab_utils:calculate_padded_vocab_size",
    releases=versions.HAS_VOCAB_UTILS,
    reason=REASON,
)
def pad_vocabulary(call: Call, args: Namespace | None = None) -> int:
    """Returns the padded size. Depending on the version, Megatron passes the flags or the sizes."""
    tokens = call.argument(call.target.names[0])
    if job.saved_vocabulary and tokens <= job.saved_vocabulary:
        return job.saved_vocabulary
    if not (job.decision and job.provisional):
        return call()
    if args is None:
        ranks = call.argument("tensor_model_parallel_size")
        ours = call(tensor_model_parallel_size=1)
    else:
        ranks = args.tensor_model_parallel_size
        ours = call(args=config_with(args, tensor_model_parallel_size=1))
    job.provisional.stock_vocabularies[ours] = round_up(ours, job.vocabulary_multiple * ranks)
    return ours
