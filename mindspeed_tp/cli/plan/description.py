"""One entry of `plan`'s report: a model at one TP size."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.layout import (
    ModelLayout,
    ModelShape,
    Split,
    alternatives,
    axes,
    load_balancing,
    traffic,
    work,
)
from mindspeed_tp.layout.cost import BYTES_PER_PARAMETER, WeightCounts
from mindspeed_tp.layout.decision import Unaligned, decide, stock_shape
from mindspeed_tp.layout.mixers import MixerLayout
from mindspeed_tp.layout.options import Options
from mindspeed_tp.layout.step import Place, Step, places


def describe(
    model: ModelSizes,
    options: Options,
    ranks: int,
    step: Step,
    balancing_cost: load_balancing.Cost | None,
    speeds: tuple[int, ...] = (),
) -> dict[str, Any]:
    decision = decide(replace(model.shape, speeds=speeds), ranks, options)
    shape, reasons, replaced = decision.shape, [], []
    if isinstance(decision, Unaligned):
        layout, reasons = decision.layout, [reason.text for reason in decision.reasons.items]
        replaced = [conflict.as_log_line() for conflict in decision.replaced]
        weights = WeightCounts.of_layout(layout)
        sent = traffic.of_layout(layout, step, balancing_cost)
        done, never, always = (
            work.of_layout(layout, step, None if speeds else each)
            for each in (balancing_cost, None, load_balancing.FREE)
        )
        shards = [_unaligned_shards(layout, rank) for rank in range(ranks)]
        mixers = list(layout.mixers.values())
        expert_columns = layout.splits.get(axes.EXPERT_WIDTH)
    else:
        weights, sent = WeightCounts.of_stock(shape, ranks), traffic.of_stock(shape, ranks, step)
        done = never = always = work.of_stock(shape, ranks, step)
        shards = [_stock_shards(shape, ranks, rank) for rank in range(ranks)]
        mixers = [MixerLayout.equal(each, ranks) for each in shape.mixers]
        expert_columns = shape.experts and Split.balanced(shape.experts.width, shape.experts.ranks)

    useful, total = work.of_stock(model.shape, ranks, step).total, done.total
    padded = alternatives.padded(shape, ranks)
    padded_use = work.of_stock(padded, ranks, step).device_use(useful)
    stock_takes_it = not stock_shape(model.shape, ranks, options).uneven_sizes(ranks)
    return {
        "tp": ranks,
        "divides": stock_takes_it and (not shape.experts or shape.experts.counts.even),
        "layers": "unaligned" if reasons else "stock",
        "unaligned_because": reasons,
        "replaced": replaced,
        "device_use": done.device_use(useful),
        "sharing": {
            "on": done != never,
            "device_use_without": never.device_use(useful),
            "device_use_with": always.device_use(useful),
        },
        "padded": {"heads": padded.heads, "groups": padded.groups, "device_use": padded_use},
        "largest_dividing": _largest_dividing(model.shape, ranks, speeds or (1,) * ranks),
        "ranks": [
            shards[place.tp]
            | {each.mixer.name: _mixer_shards(each, place.tp) for each in mixers}
            | _expert_shards(shape, expert_columns, place)
            | _parameters(model, weights, device, place)
            | {
                "work": {name: shares[device] / total for name, shares in done.blocks.items()},
                "sent_bytes": {name: amounts[device] for name, amounts in sent.items()},
            }
            for device, place in enumerate(places(shape, ranks))
        ],
    }


def _largest_dividing(shape: ModelShape, ranks: int, speeds: tuple[int, ...]) -> dict[str, float]:
    tp = alternatives.largest_dividing(shape, ranks)
    use = tp * sorted(speeds)[-tp] / sum(speeds)  # It runs on the fastest, and waits for the last.
    if shape.experts is None:
        return {"tp": tp, "device_use": use}
    ep = next(n for n in range(shape.experts.parallel, 0, -1) if shape.experts.number % n == 0)
    return {"tp": tp, "ep": ep, "device_use": min(use, ep / shape.experts.parallel)}


def _parameters(
    model: ModelSizes, weights: WeightCounts, device: int, place: Place
) -> dict[str, int]:
    """Counts a device's parameters and memory. A replicated one counts only on its first device."""
    # Each kind's count, and the number of devices that hold one copy of that kind.
    kinds = [
        (model.replicated, 1),
        (model.dense_parameters(weights, place.tp), weights.attention.ranks),
    ]
    if experts := model.shape.experts:
        own_experts = model.expert_layers * experts.counts.sizes[place.ep]
        span = experts.ranks * experts.parallel
        kinds.append((own_experts * weights.expert.sizes[place.expert_tp], span))
    return {
        "parameters": sum(count for count, span in kinds if device < span),
        "memory_bytes": sum(count for count, _ in kinds) * BYTES_PER_PARAMETER,
    }


def _mixer_shards(layout: MixerLayout, rank: int) -> dict[str, Any]:
    return {"heads": _bounds(layout.heads.rows(rank)), "groups": _bounds(layout.groups.rows(rank))}


def _expert_shards(shape: ModelShape, columns: Split | None, place: Place) -> dict[str, Any]:
    if not (shape.experts and columns):
        return {}
    return {
        "experts": _bounds(shape.experts.counts.rows(place.ep)),
        "expert_ffn": _bounds(columns.rows(place.expert_tp)),
    }


def _unaligned_shards(layout: ModelLayout, rank: int) -> dict[str, Any]:
    return {
        "heads": _bounds(layout.attention.heads_by_rank[rank]),
        "ranks_in_head": len(layout.attention.head_group_of(rank)),
        "kv_groups": layout.attention.owned_groups(rank),
        "kv_from_rank": layout.attention.kv_sources[rank],
        "ffn": _bounds(layout[axes.FFN].rows(rank)),
        "vocabulary": _bounds(layout[axes.VOCABULARY].rows(rank)),
    }


def _stock_shards(shape: ModelShape, ranks: int, rank: int) -> dict[str, Any]:
    """Describes a rank's equal shards. Ranks that share a KV group all list that group."""
    assert shape.vocabulary is not None
    heads, ffn, vocabulary = (
        Split.balanced(size, ranks).rows(rank)
        for size in (shape.heads, shape.ffn, shape.vocabulary)
    )
    per_group = shape.heads // shape.groups
    return {
        "heads": _bounds(heads),
        "ranks_in_head": 1,
        "kv_groups": list(range(heads[0] // per_group, heads[-1] // per_group + 1)),
        "kv_from_rank": None,
        "ffn": _bounds(ffn),
        "vocabulary": _bounds(vocabulary),
    }


def _bounds(rows: range) -> list[int]:
    return [rows.start, rows.stop]
