"""The pipeline schedules, which size a rank's messages as the sequence over the TP size."""

from __future__ import annotations

from typing import Any

from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.utils import get_model_config

from mindspeed_tp.backends import current_backend
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import Split, refusals
from mindspeed_tp_patches.engine.registry import Original, patch
from mindspeed_tp_patches.entry import lengths

SCHEDULES = "megatron.core.pipeline_parallel.schedules"
REASON = "It expects equally many rows on all ranks, and later stages cannot tell the length."


@patch(f"{SCHEDULES}:forward_backward_pipelining_with_interleaving", reason=REASON)
@patch(f"{SCHEDULES}:forward_backward_pipelining_without_interleaving", reason=REASON)
def schedule(original: Original, **options: Any) -> Any:
    chunks = options["model"] if isinstance(options["model"], list) else [options["model"]]
    config = get_model_config(chunks[0])
    # With variable lengths, stages tell each other their shapes and ranks exchange their sizes.
    if not config.sequence_parallel or config.variable_seq_lengths:
        return original(**options)
    name = "decoder_seq_length" if options.get("decoder_seq_length") else "seq_length"
    length = options[name] // config.context_parallel_size
    split = Split.of_sequence(length, config.tensor_model_parallel_size)
    if 0 in split.sizes and current_backend().device == "npu":
        raise UnsupportedError(
            f"On Ascend a pipeline needs a token for each of {split.ranks} tensor-parallel ranks, "
            f"but has {length}. Pad the sequence, or turn sequence parallelism off."
        )
    if not split.even:
        rows = split.sizes[_checked_models(chunks, split)[0].pg_collection.tp.rank()]
        options[name] = rows * split.ranks * config.context_parallel_size  # divides into `rows`
    with lengths.scheduled_length.set(length):
        return original(**options)


def _checked_models(chunks: list[Any], split: Split) -> list[Any]:
    """Refuses here, where all stages do so together."""
    modules = (module for chunk in chunks for module in chunk.modules())
    models = [module for module in modules if isinstance(module, (GPTModel, BertModel))]
    if not models:
        raise refusals.refusal(
            "other_models", f"a sequence of {split.total} on {split.ranks} ranks"
        )
    for model in models:
        lengths.check_uneven_sequence(model, split)
    return models
