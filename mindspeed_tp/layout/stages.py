"""Splits layers over pipeline stages whose number they do not divide."""

from __future__ import annotations

from itertools import accumulate, pairwise


def layers_by_stage(layers: int, stages: int, *, embedding: bool, loss: bool) -> list[int]:
    """Returns each stage's layers, as evenly as they go.

    `embedding` and `loss` say whether those count as a layer of the first and of the last stage.
    They cost time in any case, so those two stages are the last to get one layer more.
    """
    each, spare = divmod(layers + embedding + loss, stages)
    longer = [*range(1, stages - 1), 0][:spare]
    counts = [each + (stage in longer) for stage in range(stages)]
    counts[0] -= embedding
    counts[-1] -= loss
    return counts


def as_layout(counts: list[int], mtp_layers: int) -> str:
    """Returns Megatron's `pipeline_model_parallel_layout`, such as `Ettt|ttL`."""
    return f"E{'|'.join('t' * count for count in counts)}{'m' * mtp_layers}L"


def as_pattern(pattern: str, counts: list[int]) -> str:
    """Returns a hybrid's pattern with a `|` between the stages, such as `M*M|M-/M*`."""
    bounds = pairwise(accumulate(counts, initial=0))
    return "|".join(pattern[start:stop] for start, stop in bounds) + pattern[sum(counts) :]
