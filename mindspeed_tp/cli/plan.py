"""`mindspeed-tp plan`: who would hold what, and how that compares. It starts no ranks."""

from __future__ import annotations

import argparse
import json
import re
from dataclasses import asdict
from typing import Any

from mindspeed_tp.cli import model_sizes
from mindspeed_tp.cli.model_sizes import ModelSizes
from mindspeed_tp.cli.text import positive, span, table
from mindspeed_tp.layout import alternatives, cost, plan
from mindspeed_tp.layout.planner import LAYOUT_VERSION

# A bf16 weight, and its gradient, master copy and two Adam moments in float32.
BYTES_PER_PARAMETER = 18


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        allow_abbrev=False,
        help="show a model's layout, and its predicted device use beside the alternatives",
        description=__doc__,
    )
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a Hugging Face name, folder or config.json"
    )
    parser.add_argument(
        "--tp",
        "--tensor-model-parallel-size",
        type=_tp_sizes,
        default="2-8",
        help="a TP size, or a range (2-8)",
    )
    parser.add_argument(
        "--seq-length",
        type=positive,
        default=cost.REFERENCE_LENGTH,
        metavar="N",
        help="for the predictions; the layout does not depend on it (%(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--plot", metavar="FILE", help="also draw it, as PNG, SVG or PDF")
    model_sizes.add_megatron_flags(parser)
    parser.set_defaults(handler=run, other_flags=[])


def _tp_sizes(text: str) -> range:
    first, *last = map(positive, re.split(r"-|\.\.", text, maxsplit=1))
    sizes = range(first, (last[0] if last else first) + 1)
    if not sizes:
        raise argparse.ArgumentTypeError(f"{text!r} is empty; write the smaller size first")
    return sizes


def run(flags: argparse.Namespace) -> int:
    model = _read_model(flags)
    # A range stops at the number of heads. A first size beyond it raises, with the reason.
    sizes = [size for size in flags.tp if size <= model.shape.heads] or [flags.tp[0]]
    report = {
        "model": asdict(model.shape) | {"layers": model.layers, "tied": model.tied},
        "sequence_length": flags.seq_length,
        "layout_version": LAYOUT_VERSION,
        "plans": [describe(model, size, flags.seq_length) for size in sizes],
        "more_ranks_than_heads": [size for size in flags.tp if size not in sizes],
    }
    if flags.plot:
        from mindspeed_tp.cli.plan_picture import draw

        draw(report, flags.plot)
    print(json.dumps(report, indent=2) if flags.json else _as_text(report))
    return 0


def _read_model(flags: argparse.Namespace) -> ModelSizes:
    if flags.model is None or model_sizes.megatron_flags_given(flags):
        # Among other flags, what looks like a MODEL is the value of one of them.
        if flags.model and not flags.other_flags:
            raise ValueError(f"Give either {flags.model} or Megatron's flags, not both.")
        return model_sizes.from_flags(flags)
    if flags.other_flags:
        raise ValueError(f"Unrecognized arguments: {' '.join(flags.other_flags)}")
    return model_sizes.from_config(flags.model)


def describe(model: ModelSizes, ranks: int, length: int) -> dict[str, Any]:
    layout = plan(model.shape, ranks)
    assert layout.vocabulary is not None
    work = cost.work(layout, model.layers, length)
    parameters = cost.matrix_parameters(layout, model.layers, model.tied)
    padded = alternatives.padded(model.shape, ranks)
    smaller = alternatives.largest_dividing(model.shape, ranks)
    padded_use = cost.even_work(padded, ranks, model.layers, length).device_use(work.total)
    divides = padded == model.shape
    return {
        "tp": ranks,
        "divides": divides,
        "device_use": padded_use if divides else work.device_use(),
        "padded": {"heads": padded.heads, "groups": padded.groups, "device_use": padded_use},
        "largest_dividing": {"tp": smaller, "device_use": smaller / ranks},
        "ranks": [
            {
                "heads": _bounds(layout.attention.heads.rows(rank)),
                "kv_groups": layout.attention.owned_groups(rank),
                "kv_from_rank": layout.attention.kv_sources[rank],
                "ffn": _bounds(layout.ffn.rows(rank)),
                "vocabulary": _bounds(layout.vocabulary.rows(rank)),
                "parameters": parameters[rank],
                "memory_bytes": parameters[rank] * BYTES_PER_PARAMETER,
                "work": {name: shares[rank] / work.total for name, shares in work.blocks.items()},
            }
            for rank in range(ranks)
        ],
    }


def _bounds(rows: range) -> list[int]:
    return [rows.start, rows.stop]


def _as_text(report: dict[str, Any]) -> str:
    parts = [
        "{layers} layers, hidden {hidden}, {heads} heads of {head_size} in {groups} KV groups, "
        "FFN {ffn}, vocabulary {vocabulary}".format(**report["model"])
    ]
    header: tuple[str, ...]
    header = ("rank", "heads", "K/V", "K/V from", "FFN", "vocabulary", "parameters", "memory")
    for entry in report["plans"]:
        note = ": divides, so stock's layers run; this is the layout if forced" * entry["divides"]
        rows = [_rank_row(rank, held) for rank, held in enumerate(entry["ranks"])]
        parts.append(f"TP {entry['tp']}{note}\n{table(header, rows)}")
    rows = [
        (
            entry["tp"],
            f"{entry['device_use']:.0%}",
            "{device_use:.0%} ({heads}/{groups})".format(**entry["padded"]),
            "{device_use:.0%} (TP {tp})".format(**entry["largest_dividing"]),
        )
        for entry in report["plans"]
    ]
    header = ("TP", "mindspeed-tp", "padded (heads/groups)", "largest TP that divides")
    parts.append(
        f"Predicted device use at sequence {report['sequence_length']}, from FLOPs alone\n"
        f"{table(header, rows)}"
    )
    if skipped := report["more_ranks_than_heads"]:
        parts.append(f"TP {skipped[0]} and above would leave a rank without a head.")
    parts.append(
        f"Memory is {BYTES_PER_PARAMETER} bytes per matrix entry (bf16 training with Adam), "
        "without activations."
    )
    return "\n\n".join(parts)


def _rank_row(rank: int, held: dict[str, Any]) -> tuple[object, ...]:
    return (
        rank,
        span(range(*held["heads"])),
        span(held["kv_groups"]),
        "-" if held["kv_from_rank"] is None else f"rank {held['kv_from_rank']}",
        span(range(*held["ffn"])),
        span(range(*held["vocabulary"])),
        f"{held['parameters'] / 1e6:,.1f} M",
        f"{held['memory_bytes'] / 2**30:.2f} GiB",
    )
