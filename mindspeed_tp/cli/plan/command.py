"""`mindspeed-tp plan`: who would hold what, and how that compares. It starts no ranks."""

from __future__ import annotations

import argparse
import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mindspeed_tp.cli.plan import hf_config, megatron_flags, tables
from mindspeed_tp.cli.plan.model_sizes import ModelSizes
from mindspeed_tp.cli.text import positive
from mindspeed_tp.hf import hub
from mindspeed_tp.layout import ModelLayout, ModelShape, Split, alternatives, cost, limits, plan
from mindspeed_tp.layout.decision import Unaligned, decide, stock_shape
from mindspeed_tp.layout.planner import LAYOUT_VERSION
from mindspeed_tp.layout.wishes import Wishes

#: A report has a row for each rank of each TP size. `--tp 1-199` comes to 19,900.
MAX_ROWS = 20_000

_NOT_PLANNED = ("experts", "latent", "mtp")
_TE_IS_INSTALLED = (
    "Transformer Engine is installed. Without it, sizes that divide get the unaligned layers too, "
    "unless --transformer-impl is local; add --unaligned-linear to see those."
)


def register(commands: argparse._SubParsersAction) -> None:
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
        help="for the predictions, and for --sequence-parallel (%(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--plot", metavar="FILE", help="also draw it, as PNG, SVG or PDF")
    parser.add_argument(
        "--text-only", action="store_true", help="of a multimodal MODEL, plan the language model"
    )
    parser.add_argument(
        "--unaligned-linear",
        action="store_true",
        help="show the unaligned layers even where all sizes divide",
    )
    megatron_flags.add_to(parser)
    parser.set_defaults(handler=run, other_flags=[])


def _tp_sizes(text: str) -> range:
    first, *last = map(positive, re.split(r"-|\.\.", text, maxsplit=1))
    sizes = range(first, (last[0] if last else first) + 1)
    if not sizes:
        raise argparse.ArgumentTypeError(f"{text!r} is empty; write the smaller size first")
    return sizes


def run(flags: argparse.Namespace) -> int:
    limits.require_at_most(limits.MAX_RANKS, flags.tp[-1], "--tp")
    limits.require_at_most(limits.MAX_WIDTH, flags.seq_length, "--seq-length")
    model, wishes = _read_input(flags)
    # A range stops at the number of heads. A first size beyond it raises, with the reason.
    sizes = [size for size in flags.tp if size <= model.shape.heads] or [flags.tp[0]]
    if sum(sizes) > MAX_ROWS:
        raise ValueError(
            f"--tp {sizes[0]}-{sizes[-1]} comes to {sum(sizes):,} ranks in all, above the limit "
            f"of {MAX_ROWS:,} for one report. Give a shorter range."
        )
    plans = [describe(model, wishes, size, flags.seq_length) for size in sizes]
    assumed = list(model.assumed)
    relies_on_te = _has_megatrons_flags(flags) and wishes != megatron_flags.wishes_of(flags, False)
    if relies_on_te and any(entry["layers"] == "stock" for entry in plans):
        assumed.append(_TE_IS_INSTALLED)
    sizes_of_model = {
        name: size for name, size in asdict(model.shape).items() if name not in _NOT_PLANNED
    }
    totals = {
        "layers": model.layers,
        "tied": model.tied,
        "parameters": model.split_parameters() + model.replicated,
        "replicated_parameters": model.replicated,
    }
    report = {
        "model": sizes_of_model | totals,
        "assumed": assumed,
        "sequence_length": flags.seq_length,
        "layout_version": LAYOUT_VERSION,
        "plans": plans,
        "more_ranks_than_heads": [size for size in flags.tp if size not in sizes],
    }
    if flags.plot:
        if _is_config(Path(flags.plot), flags):
            raise ValueError(f"--plot {flags.plot} is the model's config. Choose another file.")
        from mindspeed_tp.cli.plan.picture import draw

        draw(report, flags.plot)
    print(json.dumps(report, indent=2) if flags.json else tables.as_text(report))
    return 0


def _is_config(file: Path, flags: argparse.Namespace) -> bool:
    from_config = flags.model and not flags.other_flags
    return bool(from_config) and file.exists() and file.samefile(hub.config_file(flags.model))


def _has_megatrons_flags(flags: argparse.Namespace) -> bool:
    # Among other flags, what looks like a MODEL is the value of one of them.
    return flags.model is None or bool(megatron_flags.given(flags) and flags.other_flags)


def _read_input(flags: argparse.Namespace) -> tuple[ModelSizes, Wishes]:
    wishes = megatron_flags.wishes_of(flags, has_te=True)
    if _has_megatrons_flags(flags):
        return megatron_flags.model_of(flags), wishes
    if megatrons := megatron_flags.given(flags):
        raise ValueError(
            f"Give either {flags.model} or Megatron's flags ({', '.join(megatrons)}), not both."
        )
    if flags.other_flags:
        raise ValueError(f"Unrecognized arguments: {' '.join(flags.other_flags)}")
    # The vocabulary stays as it is, since import-hf fixes it with --padded-vocab-size.
    return hf_config.from_config(flags.model, flags.text_only), replace(
        wishes, vocabulary_multiple=None
    )


def describe(model: ModelSizes, wishes: Wishes, ranks: int, length: int) -> dict[str, Any]:
    useful = cost.work(plan(model.shape, ranks), model.layers, length).total
    decision = decide(model.shape, ranks, wishes)
    reasons = []
    if isinstance(decision, Unaligned):
        layout, reasons = decision.layout, [reason.text for reason in decision.cause.reasons]
        work = cost.work(layout, model.layers, length)
        parameters = cost.matrix_parameters(layout, model.layers, model.tied)
        holdings = [_unaligned_holdings(layout, rank) for rank in range(ranks)]
    else:
        work = cost.even_work(decision.shape, ranks, model.layers, length)
        parameters = [model.split_parameters(decision.shape) // ranks] * ranks
        holdings = [_stock_holdings(decision.shape, ranks, rank) for rank in range(ranks)]

    padded = alternatives.padded(decision.shape, ranks)
    padded_use = cost.even_work(padded, ranks, model.layers, length).device_use(useful)
    smaller = alternatives.largest_dividing(model.shape, ranks)
    total_work = work.total
    return {
        "tp": ranks,
        "divides": not stock_shape(model.shape, ranks, wishes).uneven_sizes(ranks),
        "layers": "unaligned" if reasons else "stock",
        "unaligned_because": reasons,
        "device_use": work.device_use(useful),
        "padded": {"heads": padded.heads, "groups": padded.groups, "device_use": padded_use},
        "largest_dividing": {"tp": smaller, "device_use": smaller / ranks},
        "ranks": [
            holdings[rank]
            | {
                # Copies count once, on the first rank, as in Megatron's norms and checkpoints.
                "parameters": parameters[rank] + (model.replicated if rank == 0 else 0),
                "memory_bytes": (parameters[rank] + model.replicated) * cost.BYTES_PER_PARAMETER,
                "work": {name: shares[rank] / total_work for name, shares in work.blocks.items()},
            }
            for rank in range(ranks)
        ],
    }


def _unaligned_holdings(layout: ModelLayout, rank: int) -> dict[str, Any]:
    assert layout.vocabulary is not None
    return {
        "heads": _bounds(layout.attention.heads.rows(rank)),
        "kv_groups": layout.attention.owned_groups(rank),
        "kv_from_rank": layout.attention.kv_sources[rank],
        "ffn": _bounds(layout.ffn.rows(rank)),
        "vocabulary": _bounds(layout.vocabulary.rows(rank)),
    }


def _stock_holdings(shape: ModelShape, ranks: int, rank: int) -> dict[str, Any]:
    """Where ranks share a KV group, each holds an equal part of the group's QKV rows."""
    assert shape.vocabulary is not None
    heads, ffn, vocabulary = (
        Split.balanced(size, ranks).rows(rank)
        for size in (shape.heads, shape.ffn, shape.vocabulary)
    )
    per_group = shape.heads // shape.groups
    return {
        "heads": _bounds(heads),
        "kv_groups": list(range(heads[0] // per_group, heads[-1] // per_group + 1)),
        "kv_from_rank": None,
        "ffn": _bounds(ffn),
        "vocabulary": _bounds(vocabulary),
    }


def _bounds(rows: range) -> list[int]:
    return [rows.start, rows.stop]
