"""Prints the report of `mindspeed-tp plan` as tables."""

from __future__ import annotations

from typing import Any

from mindspeed_tp.cli.text import span, table
from mindspeed_tp.environment import SHARE, load_balancing
from mindspeed_tp.layout import patterns
from mindspeed_tp.layout.cost import BYTES_PER_PARAMETER
from mindspeed_tp.layout.load_balancing import cost_on

_MIXERS = {"gdn": "Gated DeltaNet", "mamba": "Mamba"}


def introduction(report: dict[str, Any]) -> list[str]:
    """Returns the paragraphs on the model and on what was assumed."""
    parts = [_summary(report["model"])]
    if report["assumed"]:
        parts.append("\n  - ".join(["Assumed", *report["assumed"]]))
    return parts


def as_text(report: dict[str, Any]) -> str:
    model, parts = report["model"], introduction(report)
    parts += [_ranks_table(entry, model) for entry in report["plans"]]
    parts.append(
        f"Predicted device use at sequence {report['sequence_length']}, from FLOPs alone\n"
        + _table([_device_use_row(entry) for entry in report["plans"]])
    )
    if not report["weights"] and any(entry["layers"] == "unaligned" for entry in report["plans"]):
        parts.append(_about_load_balancing(report["device"]))
    parts += [line for entry in report["plans"] for line in entry["replaced"]]
    if report["left_out"]:
        parts.append(report["left_out"])
    if replicated := model["replicated_parameters"]:
        parts.append(
            f"Every rank has a copy of {_millions(replicated)} parameters that are not split, "
            "such as position embeddings or routers.\nThey count in each rank's memory, and once "
            "in the parameters, under rank 0."
        )
    parts.append(
        "Parameters are the entries of weight matrices, without biases and norms.\n"
        f"Memory is {BYTES_PER_PARAMETER} bytes for each (bf16 training with Adam), "
        "without activations.\n"
        f"Sent is for a microbatch of {report['micro_batch_size']}, forward and backward, in bf16 "
        "with sequence parallelism."
    )
    return "\n\n".join(parts)


def _about_load_balancing(device: str) -> str:
    setting = load_balancing()
    if isinstance(setting, bool):
        return f"{SHARE} has turned attention load balancing {'on' if setting else 'off'}."
    if cost_on(device, setting) is None:
        return (
            f"Attention load balancing is off on {device} until its cost is measured.\n"
            f"`mindspeed-tp doctor --ranks N` does that, and prints a value for {SHARE}."
        )
    return (
        f"Attention load balancing is used where it is faster on {device}.\n"
        f"{SHARE}=0 or 1 turns that off or on everywhere."
    )


def _summary(model: dict[str, Any]) -> str:
    parts = ["{layers} layers, hidden {hidden}".format(**model)]
    if latent := model.get("latent"):
        parts.append(f"{model['heads']} heads of {latent['query_per_head']} with latent attention")
    else:
        parts.append("{heads} heads of {head_size} in {groups} KV groups".format(**model))
    for name in filter(model.__contains__, _MIXERS):
        sizes = "{heads} heads of {head_size} in {groups} groups in {layers} layers"
        parts.append(f"{_MIXERS[name]} with {sizes.format(**model[name])}")
    if model.get("mtp_layers"):
        parts.append(f"multi-token prediction of depth {model['mtp_layers']}")
    if _has_dense_layers(model):
        parts.append(f"FFN {model['ffn']}")
    if experts := model.get("experts"):
        parts.append("{top_k} of {number} experts of {ffn} in {layers} layers".format(**experts))
    parts.append(f"vocabulary {model['vocabulary']}")
    return f"{', '.join(parts)}: {_millions(model['parameters'])} parameters"


def _has_dense_layers(model: dict[str, Any]) -> bool:
    if "blocks" in model:
        return patterns.MLP in model["blocks"]
    return "experts" not in model or model["experts"]["layers"] < model["layers"]


def _ranks_table(entry: dict[str, Any], model: dict[str, Any]) -> str:
    if entry["layers"] == "unaligned":
        title = f"unaligned layers, for {', '.join(entry['unaligned_because'])}"
    else:
        title = "divides, so stock's layers run"
        if (padded := entry["ranks"][-1]["vocabulary"][1]) != model["vocabulary"]:
            title += f", with the vocabulary padded to {padded}"
    rows = [_rank_row(rank, held, model) for rank, held in enumerate(entry["ranks"])]
    devices = f" on {len(rows)} devices" if len(rows) > entry["tp"] else ""
    return f"TP {entry['tp']}{devices}: {title}\n{_table(rows)}"


def _rank_row(rank: int, held: dict[str, Any], model: dict[str, Any]) -> dict[str, object]:
    part = f"1/{held['ranks_in_head']} of " if held["ranks_in_head"] > 1 else ""
    row = {
        "rank": rank,
        "heads": part + span(range(*held["heads"])),
        "K/V": span(held["kv_groups"]),
        "K/V from": "-" if held["kv_from_rank"] is None else f"rank {held['kv_from_rank']}",
    }
    for name in filter(held.__contains__, _MIXERS):
        row[f"{_MIXERS[name]} heads"] = span(range(*held[name]["heads"]))
    if _has_dense_layers(model):
        row["FFN"] = span(range(*held["ffn"]))
    if "experts" in held:
        row["experts"] = span(range(*held["experts"]))
        row["their FFN"] = span(range(*held["expert_ffn"]))
    return row | {
        "vocabulary": span(range(*held["vocabulary"])),
        "parameters": _millions(held["parameters"]),
        "memory": f"{held['memory_bytes'] / 2**30:.2f} GiB",
        "sent": f"{sum(held['sent_bytes'].values()) / 2**20:,.0f} MiB",
    }


def _device_use_row(entry: dict[str, Any]) -> dict[str, object]:
    both, smaller = entry["sharing"], entry["largest_dividing"]
    experts = f", EP {smaller['ep']}" if "ep" in smaller else ""
    return {
        "TP": entry["tp"],
        "mindspeed-tp": f"{entry['device_use']:.0%}",
        "balancing off / on": "{device_use_without:.0%} / {device_use_with:.0%}".format(**both),
        "padded (heads/groups)": "{device_use:.0%} ({heads}/{groups})".format(**entry["padded"]),
        "largest TP that divides": f"{smaller['device_use']:.0%} (TP {smaller['tp']}{experts})",
    }


def _table(rows: list[dict[str, object]]) -> str:
    return table(list(rows[0]), (list(row.values()) for row in rows))


def _millions(count: int) -> str:
    """Formats a count in millions, with at least three significant digits."""
    return f"{count / 1e6:,.1f} M" if count >= 1e7 else f"{count / 1e6:.3g} M"
