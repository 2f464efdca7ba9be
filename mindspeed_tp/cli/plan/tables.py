"""Prints the report of `mindspeed-tp plan` as tables."""

from __future__ import annotations

from typing import Any

from mindspeed_tp.cli.text import span, table
from mindspeed_tp.layout.cost import BYTES_PER_PARAMETER


def as_text(report: dict[str, Any]) -> str:
    model = report["model"]
    parts = [
        "{layers} layers, hidden {hidden}, {heads} heads of {head_size} in {groups} KV groups, "
        "FFN {ffn}, vocabulary {vocabulary}: ".format(**model)
        + f"{_millions(model['parameters'])} parameters"
    ]
    if report["assumed"]:
        parts.append("\n  - ".join(["Assumed", *report["assumed"]]))
    parts += [_ranks_table(entry, model["vocabulary"]) for entry in report["plans"]]
    parts.append(
        f"Predicted device use at sequence {report['sequence_length']}, from FLOPs alone\n"
        f"{_device_use_table(report['plans'])}"
    )
    if skipped := report["more_ranks_than_heads"]:
        parts.append(f"TP {skipped[0]} and above would leave a rank without a head.")
    if replicated := model["replicated_parameters"]:
        parts.append(
            f"Every rank has a copy of {_millions(replicated)} parameters that are not split, "
            "such as position embeddings.\nThey count in each rank's memory, and once in the "
            "parameters, under rank 0."
        )
    parts.append(
        "Parameters are the entries of weight matrices, without biases and norms.\n"
        f"Memory is {BYTES_PER_PARAMETER} bytes for each (bf16 training with Adam), "
        "without activations."
    )
    return "\n\n".join(parts)


def _ranks_table(entry: dict[str, Any], vocabulary: int) -> str:
    if entry["layers"] == "unaligned":
        title = f"unaligned layers, for {', '.join(entry['unaligned_because'])}"
    else:
        title = "divides, so stock's layers run"
        if (padded := entry["ranks"][-1]["vocabulary"][1]) != vocabulary:
            title += f", with the vocabulary padded to {padded}"
    header = ("rank", "heads", "K/V", "K/V from", "FFN", "vocabulary", "parameters", "memory")
    rows = [_rank_row(rank, held) for rank, held in enumerate(entry["ranks"])]
    return f"TP {entry['tp']}: {title}\n{table(header, rows)}"


def _rank_row(rank: int, held: dict[str, Any]) -> tuple[object, ...]:
    return (
        rank,
        span(range(*held["heads"])),
        span(held["kv_groups"]),
        "-" if held["kv_from_rank"] is None else f"rank {held['kv_from_rank']}",
        span(range(*held["ffn"])),
        span(range(*held["vocabulary"])),
        _millions(held["parameters"]),
        f"{held['memory_bytes'] / 2**30:.2f} GiB",
    )


def _device_use_table(plans: list[dict[str, Any]]) -> str:
    rows = [
        (
            entry["tp"],
            f"{entry['device_use']:.0%}",
            "{device_use:.0%} ({heads}/{groups})".format(**entry["padded"]),
            "{device_use:.0%} (TP {tp})".format(**entry["largest_dividing"]),
        )
        for entry in plans
    ]
    return table(("TP", "mindspeed-tp", "padded (heads/groups)", "largest TP that divides"), rows)


def _millions(count: int) -> str:
    """With at least three digits, so that rounding is not a large part of a small model."""
    return f"{count / 1e6:,.1f} M" if count >= 1e7 else f"{count / 1e6:.3g} M"
