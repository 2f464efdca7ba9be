"""Sends document boundaries (--reset-attention-mask) to pipeline stages that get no batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

from megatron.core import parallel_state
from megatron.core.models.common.language_module.language_module import LanguageModule

from mindspeed_tp.ops.attention.document_mask import DocumentMask, share
from mindspeed_tp_patches.engine import Call

KEY = "attention_mask"


@contextmanager
def with_documents(call: Call, models: list[LanguageModule]) -> Iterator[Call]:
    """Wraps a schedule: rank 0 reads the step's batches ahead, and broadcasts their masks."""
    stages = parallel_state.get_pipeline_model_parallel_world_size() * len(models)
    if stages <= 2:
        yield call
        return
    group, count = parallel_state.get_model_parallel_group(), call.argument("num_microbatches")
    given, masks = call.argument("data_iterator"), [None] * count
    first, *others = given if isinstance(given, list) else [given]
    if group.rank() == 0 and first is not None:
        first = iter(partial(next, first), None)  # Megatron's iterator has only `__next__`.
        batches = list(islice(first, count))
        masks[: len(batches)] = [b.get(KEY) if isinstance(b, dict) else None for b in batches]
        first = chain(batches, first)
        call = call.with_changes(
            data_iterator=[first, *others] if isinstance(given, list) else first
        )
    shared = share(masks, call.argument("micro_batch_size"), call.argument("seq_length"), group)
    with ExitStack() as hooks:
        for model in models:
            if shared and not (model.pre_process or model.post_process):
                hook = partial(_fill_in, iter(shared))
                hooks.enter_context(model.register_forward_pre_hook(hook, with_kwargs=True))
        yield call


def _fill_in(
    masks: Iterator[DocumentMask], model: LanguageModule, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]]:
    mask = next(masks, None)
    if len(args) > 2:
        return (*args[:2], mask if args[2] is None else args[2], *args[3:]), kwargs
    return args, kwargs | {KEY: mask} if kwargs.get(KEY) is None else kwargs
