"""`mindspeed-tp plan`: shows each rank's shards and the predicted device use, without a run."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mindspeed_tp import environment
from mindspeed_tp.cli.plan import hf_config, megatron_flags, pasted, refused_flags, tables
from mindspeed_tp.cli.plan.description import describe
from mindspeed_tp.cli.plan.megatron_flags import options_of
from mindspeed_tp.cli.text import positive
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf import hub
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.layout import cost, limits, load_balancing, patterns
from mindspeed_tp.layout.options import Options
from mindspeed_tp.layout.planner import LAYOUT_VERSION
from mindspeed_tp.layout.step import Step, device_count

#: A report has a row for each rank of each TP size. `--tp 1-199` comes to 19,900.
MAX_ROWS = 20_000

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
        "--ep", "--expert-model-parallel-size", type=positive, default=1, help="the EP size (1)"
    )
    parser.add_argument(
        "--etp", "--expert-tensor-parallel-size", type=positive, help="the experts' TP size (--tp)"
    )
    parser.add_argument(
        "--device",
        choices=load_balancing.COSTS,
        help=f"decides whether attention load balancing pays ({environment.DEVICE}, or cuda)",
    )
    parser.add_argument("--micro-batch-size", type=positive, default=1, metavar="N")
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
    refused_flags.add_to(parser)
    parser.set_defaults(handler=run, other_flags=[])


def _tp_sizes(text: str) -> range:
    first, *last = map(positive, re.split(r"-|\.\.", text, maxsplit=1))
    sizes = range(first, (last[0] if last else first) + 1)
    if not sizes:
        raise argparse.ArgumentTypeError(f"{text!r} is empty; write the smaller size first")
    return sizes


def run(flags: argparse.Namespace) -> int:
    for flag, size in {"--tp": flags.tp[-1], "--ep": flags.ep, "--etp": flags.etp or 1}.items():
        limits.require_at_most(limits.MAX_RANKS, size, flag)
    limits.require_at_most(limits.MAX_WIDTH, flags.seq_length, "--seq-length")
    limits.require_at_most(limits.MAX_WIDTH, flags.micro_batch_size, "--micro-batch-size")
    model, options = _read_input(flags)
    model = model.changed(expert_model_parallel_size=flags.ep)
    limits.check_heads(model.shape.heads, model.shape.groups)
    for mixer in model.shape.mixers:
        mixer.check()
    if flags.ep > 1 and not model.shape.experts:
        model = model.assuming(f"--ep {flags.ep} has no effect, since the model has no experts.")
    device = flags.device or environment.choice(environment.DEVICE, load_balancing.COSTS) or "cuda"
    balancing_cost = load_balancing.cost_on(device, environment.load_balancing())
    plans, left_out = _plans(model, options, flags, balancing_cost)
    assumed = list(model.assumed)
    has_stock = any(entry["layers"] == "stock" for entry in plans)
    if has_stock and _has_megatrons_flags(flags) and options != options_of(flags, has_te=False):
        assumed.append(_TE_IS_INSTALLED)
    totals = {
        "layers": model.layers,
        "tied": model.tied,
        "parameters": model.split_parameters() + model.replicated,
        "replicated_parameters": model.replicated,
    }
    report = {
        "model": _sizes(model) | totals,
        "assumed": assumed,
        "sequence_length": flags.seq_length,
        "micro_batch_size": flags.micro_batch_size,
        "device": device,
        "layout_version": LAYOUT_VERSION,
        "plans": plans,
        "more_ranks_than_heads": [size for size in flags.tp if size > model.shape.heads],
        "left_out": left_out,
    }
    if flags.plot:
        plot, from_config = Path(flags.plot), not _has_megatrons_flags(flags)
        if from_config and plot.exists() and plot.samefile(hub.config_file(flags.model)):
            raise ValueError(f"--plot {flags.plot} is the model's config. Choose another file.")
        from mindspeed_tp.cli.plan.picture import draw

        draw(report, flags.plot)
    print(json.dumps(report, indent=2) if flags.json else tables.as_text(report))
    return 0


def _plans(
    model: ModelSizes,
    options: Options,
    flags: argparse.Namespace,
    balancing_cost: load_balancing.Cost | None,
) -> tuple[list[dict[str, Any]], str | None]:
    """Returns an entry for each TP size, and why it stopped early above the head count, if so."""
    step = Step(
        model.blocks, flags.seq_length, flags.micro_batch_size, model.top_k, model.mtp_layers
    )
    options = replace(options, unused=patterns.unused_by(model.pattern))
    models = {tp: model.changed(expert_tensor_parallel_size=flags.etp or tp) for tp in flags.tp}
    rows = {tp: device_count(each.shape, tp) for tp, each in models.items()}
    heads = min([model.shape.heads, *(each.heads for each in model.shape.mixers)])
    required = [tp for tp in flags.tp if tp <= heads] or [flags.tp[0]]
    _require_short(required, rows)
    plans = []
    for tp in flags.tp:
        try:
            _require_short(range(flags.tp[0], tp + 1), rows)
            at_this_size = refused_flags.with_refused(options, flags, models[tp], tp)
            plans.append(describe(models[tp], at_this_size, tp, step, balancing_cost))
        except UnsupportedError as error:
            if tp in required:
                raise
            return plans, f"TP {tp} and above are left out. {error}"
    return plans, None


def _require_short(sizes: Sequence[int], rows: dict[int, int]) -> None:
    if (total := sum(rows[tp] for tp in sizes)) > MAX_ROWS:
        raise UnsupportedError(
            f"--tp {sizes[0]}-{sizes[-1]} comes to {total:,} ranks in all, above the limit "
            f"of {MAX_ROWS:,} for one report. Give a shorter range."
        )


def _sizes(model: ModelSizes) -> dict[str, Any]:
    shape, sizes = model.shape, asdict(model.shape)
    del sizes["experts"], sizes["latent"], sizes["mtp"], sizes["other_axes"], sizes["mixers"]
    for mixer in shape.mixers:
        of_mixer = ("heads", "groups", "head_size", "state_size")
        sizes[mixer.name] = {name: getattr(mixer, name) for name in of_mixer}
        sizes[mixer.name]["layers"] = model.blocks.count(patterns.OF_MIXERS[mixer.axis])
    if shape.mixers or model.pattern or model.mtp_layers:
        sizes |= {"blocks": model.blocks, "mtp_layers": model.mtp_layers}
    if experts := shape.experts:
        sizes["experts"] = {
            "number": experts.number,
            "top_k": model.top_k,
            "ffn": experts.width,
            "shared_ffn": experts.shared_width or 0,
            "layers": model.expert_layers,
        }
        if experts.latent_size:
            sizes["experts"]["latent_size"] = experts.latent_size
    if shape.latent:
        sizes["latent"] = shape.latent._asdict()
    return sizes


def _has_megatrons_flags(flags: argparse.Namespace) -> bool:
    # Among other flags, what looks like a MODEL is the value of one of them.
    return flags.model is None or bool(megatron_flags.given(flags) and flags.other_flags)


def _read_input(flags: argparse.Namespace) -> tuple[ModelSizes, Options]:
    options = options_of(flags, has_te=True)
    if _has_megatrons_flags(flags):
        pasted.name_skipped([*flags.other_flags, flags.model or ""])
        return megatron_flags.model_of(flags), options
    if megatrons := megatron_flags.given(flags):
        raise ValueError(
            f"Give either {flags.model} or Megatron's flags ({', '.join(megatrons)}), not both."
        )
    if flags.other_flags:
        raise ValueError(f"Unrecognized arguments: {' '.join(flags.other_flags)}")
    # The vocabulary stays as it is, since import-hf fixes it with --padded-vocab-size.
    options = replace(options, vocabulary_multiple=None)
    return hf_config.from_config(flags.model, flags.text_only), options
