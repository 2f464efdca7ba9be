"""`mindspeed-tp demo`: trains a model on uneven shards, and compares it with stock on one rank."""

from __future__ import annotations

import argparse
import importlib
import os
from contextlib import closing
from dataclasses import replace

from mindspeed_tp import environment
from mindspeed_tp.cli.demo.job import Job
from mindspeed_tp.cli.text import positive, span, table
from mindspeed_tp.errors import PatchError, UnsupportedError
from mindspeed_tp.layout import ModelLayout, ModelShape, limits
from mindspeed_tp.layout.cost import WeightCounts
from mindspeed_tp.layout.decision import Unaligned, decide
from mindspeed_tp.layout.options import Options

TOLERANCE = 2e-5
_FLAGS = {
    "tp": (2, "tensor-parallel ranks"),
    "heads": (9, "query heads"),
    "groups": (3, "KV groups"),
    "head-size": (16, "size of one head"),
    "hidden": (144, "hidden size"),
    "ffn": (383, "FFN width"),
    "vocab": (1001, "vocabulary size"),
    "seq": (127, "sequence length"),
    "layers": (2, "transformer layers"),
    "steps": (60, "optimizer steps"),
}
#: The defaults that differ for --elastic.
_ELASTIC = {"tp": 4, "steps": 9}


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "demo",
        help="train a small uneven model and check it against one rank",
        description="Trains a small Llama-style model on uneven shards, and again with stock "
        "Megatron on one rank. Exits with 1 if the losses differ.",
    )
    for flag, (default, meaning) in _FLAGS.items():
        parser.add_argument(f"--{flag}", type=positive, metavar="N", help=f"{meaning} ({default})")
    parser.add_argument(
        "--elastic", action="store_true", help="on the CPU, kill one of 4 ranks and go on with 3"
    )
    parser.set_defaults(handler=run)


def run(flags: argparse.Namespace) -> int:
    defaults = {flag.replace("-", "_"): default for flag, (default, _) in _FLAGS.items()}
    for name, default in (defaults | (_ELASTIC if flags.elastic else {})).items():
        setattr(flags, name, getattr(flags, name) or default)
    if flags.elastic:
        if flags.tp < 2 or flags.steps < 2:
            raise ValueError("--elastic needs a --tp and --steps of at least 2.")
        os.environ[environment.DEVICE] = "cpu"  # Few machines have devices to spare.
    limits.require_at_most(limits.MAX_LOCAL_RANKS, flags.tp, "--tp")
    limits.require_at_most(limits.MAX_LAYERS, flags.layers, "--layers")
    limits.require_at_most(limits.MAX_WIDTH, flags.seq, "--seq")
    if flags.head_size % 2:
        raise ValueError(f"--head-size is {flags.head_size}, but RoPE needs an even one.")
    shape = ModelShape(
        flags.hidden, flags.heads, flags.groups, flags.head_size, flags.ffn, True, flags.vocab
    )
    shape = replace(shape, speeds=environment.speeds_on(flags.tp))
    decision = decide(shape, flags.tp, Options().with_environment())
    job = Job(shape, flags.layers, flags.seq, flags.steps)
    _require_memory(job)

    from mindspeed_tp.backends import current_backend

    device = current_backend().device
    _require_megatron()
    print(
        f"A Llama-style model on {flags.tp} {device} ranks: {shape.heads} heads "
        f"in {shape.groups} KV groups, FFN {shape.ffn}, vocabulary {shape.vocabulary}, "
        f"sequence {job.length}.\n"
    )
    if flags.elastic:
        from mindspeed_tp.cli.demo import elastic

        return report(elastic.play(job, flags.tp), _on_new_ranks(1, job, stock=True), "elastic")
    if isinstance(decision, Unaligned):
        print(f"Who holds what\n{_shard_table(decision.layout, job.length)}\n", flush=True)
    else:
        print("Its weights divide, so it keeps stock's layers and their even split.\n", flush=True)
    losses = _on_new_ranks(flags.tp, job, stock=False)
    return report(losses, _on_new_ranks(1, job, stock=True), f"TP {flags.tp}")


def _require_memory(job: Job) -> None:
    # A lower bound in float32: four copies of each parameter, and one sequence's activations.
    shape = job.shape
    counts = WeightCounts.of_stock(shape, 1)
    parameters = (
        job.layers * (counts.attention.total + counts.mlp.total) + 2 * counts.vocabulary.total
    )
    activations = job.length * (job.layers * (shape.hidden + shape.ffn) + (shape.vocabulary or 0))
    needed = 4 * (4 * parameters + activations)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise UnsupportedError(
            f"{parameters:,} parameters and a sequence of {job.length:,} need at least "
            f"{needed / 2**30:,.0f} GiB, and this machine has {memory / 2**30:,.0f} GiB. "
            "Use smaller sizes; `mindspeed-tp plan` shows a large model without building it."
        )


def _require_megatron() -> None:
    """Imports Megatron here first: in the ranks' fork server, an error shows only as EOFError."""
    try:
        importlib.import_module("mindspeed_tp.local_ranks.preload")
    except ImportError as error:
        raise PatchError(
            f"megatron-core cannot be loaded with mindspeed-tp's patches ({error}). "
            "`mindspeed-tp doctor` shows what is installed."
        ) from error


def _on_new_ranks(count: int, job: Job, stock: bool) -> list[float]:
    from mindspeed_tp.local_ranks.pool import RankPool

    with closing(RankPool(count)) as pool:
        return pool.run(_train, job, stock)[0]


def _train(job: Job, stock: bool) -> list[float]:
    from mindspeed_tp.cli.demo import training

    return training.train_stock(job) if stock else training.train_sharded(job)


def _shard_table(layout: ModelLayout, length: int) -> str:
    from mindspeed_tp.collectives.sequence import split_among

    heads, tokens = layout.attention, split_among(length, layout.ranks)
    rows = [
        (
            rank,
            span(heads.heads_by_rank[rank]),
            span(heads.owned_groups(rank)),
            "-" if source is None else f"{heads.kv_parts[rank][-1].group} from rank {source}",
            *(span(split.rows(rank)) for split in (layout["ffn"], layout["vocabulary"], tokens)),
        )
        for rank, source in enumerate(heads.kv_sources)
    ]
    return table(("rank", "heads", "K/V", "received K/V", "FFN", "vocabulary", "tokens"), rows)


def report(losses: list[float], expected: list[float], name: str) -> int:
    """Prints the two runs side by side, and returns the exit code."""
    gaps = [abs(a - b) / (abs(b) or 1.0) for a, b in zip(losses, expected, strict=True)]
    shown = sorted({*range(0, len(gaps), max(1, len(gaps) // 6)), len(gaps) - 1})
    rows = [(i + 1, f"{losses[i]:.6f}", f"{expected[i]:.6f}", f"{gaps[i]:.1e}") for i in shown]
    print("\nLoss\n" + table(("step", name, "stock, 1 rank", "relative gap"), rows))
    for step, gap in enumerate(gaps):
        if not gap <= TOLERANCE:  # NaN fails too
            print(f"\nFAILED: the gap is {gap:.1e} at step {step + 1}, over {TOLERANCE}.")
            return 1
    print(f"\nOK: all {len(gaps)} steps agree within {TOLERANCE} (largest gap {max(gaps):.1e}).")
    return 0
