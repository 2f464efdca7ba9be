"""The report of `plan --devices`, as data and as text."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

from mindspeed_tp.cli.plan.layouts.job import Training, as_size
from mindspeed_tp.cli.plan.layouts.search import OPEN_BATCH, Candidate, Search, ranks_by_node
from mindspeed_tp.cli.text import table
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import stages

#: The rows of the table. The JSON has all layouts that fit.
_SHOWN = 10


def build(search: Search, nodes: Sequence[int], memory: int | None) -> dict[str, Any]:
    """Ranks the layouts that need at most `memory` bytes on each device."""
    found = search.on(nodes)
    if not found:
        raise no_layout(search, sum(nodes))
    refused = refusal_of_more(search, max(found, key=lambda each: each.parallel.devices))
    if search.speeds or not all(each.has_stock_layers for each in found if each.suits_stock):
        on_stock = search.on(nodes, as_stock=True)
    else:
        on_stock = [each for each in found if each.suits_stock]
    fitting, on_stock = (fitting_in(each, memory) for each in (found, on_stock))
    closest = min(found, key=lambda each: sum(each.memory))
    return {
        "devices": sum(nodes),
        "devices_per_node": max(nodes),
        "memory_bytes": memory,
        "global_batch_size": search.global_batch(sum(nodes)),
        "hardware": search.hardware._asdict(),
        "plans": [_entry(each, search, nodes) for each in fitting],
        "stock": _stock_entry(on_stock[0], search, nodes) if on_stock else None,
        "closest": None if fitting else _entry(closest, search, nodes),
        "ways_out": [] if fitting else _ways_out(search.training),
        "refused": refused,
    }


def _ways_out(training: Training) -> list[str]:
    untried = {
        "more devices": True,
        "--use-distributed-optimizer": not training.distributed_optimizer,
        "--recompute-granularity full": training.recompute != "full",
        "a smaller microbatch": training.micro_batch > 1,
    }
    return [way for way in untried if untried[way]]


def fitting_in(found: list[Candidate], memory: float | None) -> list[Candidate]:
    return [each for each in found if memory is None or sum(each.memory) <= memory]


def no_layout(search: Search, devices: int) -> UnsupportedError:
    if search.refused:
        return UnsupportedError(search.refusal(max(search.refused, key=lambda each: each.devices)))
    sizes = (f"{name.upper()} {'/'.join(map(str, each))}" for name, each in search.sizes.items())
    return UnsupportedError(
        f"No layout on {devices} devices has {', '.join(sizes)}. Their product must fit the "
        "devices, a stage needs a layer, a CP rank an even number of tokens, an EP rank an expert, "
        "and DP must divide the microbatches. Leave out the sizes that may change."
    )


def refusal_of_more(search: Search, best: Candidate) -> str | None:
    """Returns why a layout is refused that would use more devices than `best`."""
    larger = [each for each in search.refused if each.devices > best.parallel.devices]
    return search.refusal(larger[0]) if larger else None


def _entry(candidate: Candidate, search: Search, nodes: Sequence[int]) -> dict[str, Any]:
    parallel, model = candidate.parallel, search.model
    flags = [f"{flag} {size}" for flag, size in parallel.flags(bool(model.shape.experts)).items()]
    flags += ["--sequence-parallel"] * (parallel.tp > 1)
    return parallel._asdict() | {
        "devices": parallel.devices,
        "ranks_per_node": max(ranks_by_node(candidate, nodes[:1])),
        "layers": "stock" if candidate.has_stock_layers else "unaligned",
        "flags": " ".join(flags),
        "memory_bytes": round(sum(candidate.memory)),
        "memory": dict(zip(candidate.memory._fields, map(round, candidate.memory), strict=True)),
        "step_seconds": sum(candidate.seconds),
        "seconds": candidate.seconds._asdict(),
    }


def _stock_entry(candidate: Candidate, search: Search, nodes: Sequence[int]) -> dict[str, Any]:
    """Stock must be told how to split layers that do not divide. A hybrid's pattern does that."""
    entry, model, pp = _entry(candidate, search, nodes), search.model, candidate.parallel.pp
    if model.layers % pp and not (model.pattern or search.placement.is_given):
        layout = stages.as_layout(search.layers_on(pp), model.mtp_layers)
        entry["flags"] += f" --pipeline-model-parallel-layout {shlex.quote(layout)}"
    return entry


def assumptions(search: Search) -> list[str]:
    training, (flops, in_node, network) = search.training, search.hardware
    sentences = [
        f"A device (--device {training.device}) sustains {flops / 1e12:g} TFLOP/s, and sends "
        f"{in_node / 1e9:g} GB/s inside its node and {network / 1e9:g} GB/s out of it.",
        f"Training is in {8 * training.element} bits, "
        f"{'with' if training.distributed_optimizer else 'without'} --use-distributed-optimizer, "
        f"and with {training.recompute or 'no'} recomputation.",
        "Memory counts tensors. Leave a few GB for the driver, its libraries and fragmentation.",
    ]
    if training.global_batch is None:
        sentences.append(f"The global batch is open, at about {OPEN_BATCH} microbatches a device.")
    if search.placement.is_virtual:
        sentences.append("Virtual stages count as plain ones, though they hold more activations.")
    return sentences


def as_text(report: dict[str, Any]) -> str:
    plans, stock, memory = report["plans"], report["stock"], report["memory_bytes"]
    where = f"{report['devices']:,} devices" + (f" of {as_size(memory)}" if memory else "")
    if closest := report["closest"]:
        return (
            f"Nothing fits on {where}. The smallest layout needs "
            f"{as_size(closest['memory_bytes'] - memory)} more on each:\n"
            f"{_table([('', closest)], closest)}\n\n"
            f"Use {', or '.join(report['ways_out'])}."
        )
    rows = [(str(place), each) for place, each in enumerate(plans[:_SHOWN], start=1)]
    parts = [
        f"The fastest of {len(plans):,} layouts that fit on {where}\n"
        + _table(rows + [("stock", stock)] * bool(stock), plans[0]),
        f"The best, on {plans[0]['devices']} ranks:\n  {plans[0]['flags']}",
        f"Stock's best, on {stock['devices']} ranks:\n  {stock['flags']}"
        if stock
        else "No layout that stock runs fits.",
        report["refused"],
    ]
    return "\n\n".join(filter(None, parts))


def _table(entries: list[tuple[str, dict[str, Any]]], best: dict[str, Any]) -> str:
    rows = []
    for place, entry in entries:
        memory, seconds, step = entry["memory"], entry["seconds"], entry["step_seconds"]
        sizes = ("tp", "pp", "dp", "cp", *("ep", "etp") * ("expert" in entry["flags"]))
        rows.append(
            {"": place, "devices": entry["devices"]}
            | {name.upper(): entry[name] for name in sizes}
            | {
                "layers": entry["layers"],
                "memory": as_size(entry["memory_bytes"]),
                "of it activations": as_size(memory["activations"] + memory["logits"]),
                "step": f"{step:.3g} s",
                "speed": f"{best['step_seconds'] / step:.0%}",
                "sending": f"{seconds['communication'] / step:.0%}",
                "bubble": f"{seconds['bubble'] / step:.0%}",
            }
        )
    return table(list(rows[0]), (list(row.values()) for row in rows))
