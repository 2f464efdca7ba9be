"""`mindspeed-tp plan`: shows each rank's shards, or with --devices ranks whole layouts."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mindspeed_tp import environment
from mindspeed_tp.cli.plan import inputs, pasted, refused_flags, tables
from mindspeed_tp.cli.plan.description import describe
from mindspeed_tp.cli.plan.layouts import job
from mindspeed_tp.cli.plan.layouts import report as layouts
from mindspeed_tp.cli.text import positive
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf import hub
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.layout import limits, load_balancing, patterns
from mindspeed_tp.layout.options import Options
from mindspeed_tp.layout.planner import LAYOUT_VERSION
from mindspeed_tp.layout.step import Step, device_count

#: A report has a row for each rank of each TP size. `--tp 1-199` comes to 19,900.
MAX_ROWS = 20_000
MAX_DEVICES = 2**17

_TE_IS_INSTALLED = (
    "Transformer Engine is installed. Without it, sizes that divide get the unaligned layers too, "
    "unless --transformer-impl is local; add --unaligned-linear to see those."
)


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "plan",
        allow_abbrev=False,
        help="show a model's shards, or rank its layouts on the devices that you have",
        description=__doc__,
    )
    parser.set_defaults(handler=run, other_flags=[])
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a Hugging Face name, folder or config.json"
    )
    parser.add_argument(
        "--tp",
        "--tensor-model-parallel-size",
        type=_tp_sizes,
        help="a TP size, or a range (2-8)",
    )
    parser.add_argument(
        "--ep", "--expert-model-parallel-size", type=positive, help="the EP size (1)"
    )
    parser.add_argument(
        "--etp", "--expert-tensor-parallel-size", type=positive, help="the experts' TP size (--tp)"
    )
    parser.add_argument(
        "--device",
        choices=load_balancing.COSTS,
        help=f"decides whether attention load balancing pays ({environment.DEVICE}, or cuda)",
    )
    parser.add_argument(
        "--weights", metavar="W,W,...", help=f"each TP rank's speed ({environment.WEIGHTS})"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--plot", metavar="FILE", help="also draw it, as PNG, SVG or PDF")
    parser.add_argument(
        "--text-only", action="store_true", help="of a multimodal MODEL, plan the language model"
    )
    _add_flags_for_devices(parser)
    inputs.add_flags(parser)


def _add_flags_for_devices(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "To rank whole layouts",
        "Of --tp, --pp, --cp, --ep and --etp, those that are given are kept.",
    )
    group.add_argument("--devices", type=positive, metavar="N", help="how many there are in all")
    group.add_argument(
        "--memory", type=job.size_in_bytes, metavar="SIZE", help="of each device, such as 80GB"
    )
    group.add_argument("--devices-per-node", type=positive, default=8, metavar="N", help="(8)")
    for flag, meaning in {
        "--tflops": "what a device sustains",
        "--node-bandwidth": "the GB/s that it sends inside its node",
        "--network-bandwidth": "the GB/s that it sends to other nodes",
    }.items():
        group.add_argument(flag, type=_rate, default=0, metavar="X", help=meaning)


def _rate(text: str) -> float:
    with suppress(ValueError):
        if 1e-6 <= float(text) <= 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1e-6 to 1e9")


def _tp_sizes(text: str) -> range:
    first, *last = map(positive, re.split(r"-|\.\.", text, maxsplit=1))
    sizes = range(first, (last[0] if last else first) + 1)
    if not sizes:
        raise argparse.ArgumentTypeError(f"{text!r} is empty; write the smaller size first")
    return sizes


def run(flags: argparse.Namespace) -> int:
    sizes = {"--tp": (flags.tp or [1])[-1], "--ep": flags.ep, "--etp": flags.etp}
    for flag, size in (sizes | {"--devices-per-node": flags.devices_per_node}).items():
        limits.require_at_most(limits.MAX_RANKS, size or 1, flag)
    limits.require_at_most(MAX_DEVICES, flags.devices or 1, "--devices")
    if flags.memory and not flags.devices:
        raise ValueError("--memory needs --devices, the number of devices that have it.")
    if flags.plot and flags.devices:
        raise ValueError("--plot draws the shards of each TP size. Leave out --devices for it.")
    skipped = [*flags.other_flags, *([] if inputs.is_from_config(flags) else [flags.model or ""])]
    pasted.name_skipped(skipped)
    model = inputs.model_of(flags)
    if (flags.ep or 1) > 1 and not model.shape.experts:
        model = model.assuming(f"--ep {flags.ep} has no effect, since the model has no experts.")
    device = flags.device or environment.choice(environment.DEVICE, load_balancing.COSTS) or "cuda"
    if speeds := _speeds(flags):
        flags.tp = range(len(speeds), len(speeds) + 1)
    if flags.devices:
        return _rank_layouts(flags, model, device, speeds)
    flags.tp = flags.tp or range(2, 9)
    return _show_shards(
        flags, model.changed(expert_model_parallel_size=flags.ep or 1), device, speeds
    )


def _speeds(flags: argparse.Namespace) -> tuple[int, ...]:
    speeds = (
        environment.speeds() if flags.weights is None else environment.parse_weights(flags.weights)
    )
    if speeds and flags.tp and list(flags.tp) != [len(speeds)]:
        raise ValueError(
            f"There are {len(speeds)} weights, one for each tensor-parallel rank. Give --tp "
            f"{len(speeds)}, or leave out --weights and {environment.WEIGHTS}."
        )
    return speeds


def _rank_layouts(
    flags: argparse.Namespace, model: ModelSizes, device: str, speeds: tuple[int, ...]
) -> int:
    given = {
        "pp": flags.pipeline_model_parallel_size,
        "cp": flags.context_parallel_size,
        "ep": flags.ep,
        "etp": flags.etp,
    }
    sizes: dict[str, Collection[int]] = {name: [size] for name, size in given.items() if size}
    sizes |= {"tp": flags.tp} if flags.tp else {}
    if inputs.has_experts_with_biases(flags, model):
        if (flags.etp or 1) > 1:
            raise ValueError(
                f"Megatron cannot split experts with biases, and --etp is {flags.etp}. Give "
                "--etp 1, or --disable-bias-linear."
            )
        sizes["etp"] = [1]
        model = model.assuming("The experts have biases, so Megatron needs an expert TP size of 1.")
    search = inputs.search_of(flags, model, device, device == "cuda", **sizes)
    rates = {"flops": 1e12 * flags.tflops, "in_node": 1e9 * flags.node_bandwidth}
    rates["network"] = 1e9 * flags.network_bandwidth
    hardware = search.hardware._replace(**{name: rate for name, rate in rates.items() if rate})
    search = replace(search, hardware=hardware, speeds=speeds)
    whole, rest = divmod(flags.devices, flags.devices_per_node)
    nodes = [flags.devices_per_node] * whole + [rest] * bool(rest)
    assumed = [*model.assumed, *layouts.assumptions(search)]
    report = _about(flags, model, device, speeds, assumed) | layouts.build(
        search, nodes, flags.memory
    )
    if flags.json:
        print(json.dumps(report))
    else:
        print(*tables.introduction(report), layouts.as_text(report), sep="\n\n")
    return 0 if report["plans"] else 1


def _about(
    flags: argparse.Namespace,
    model: ModelSizes,
    device: str,
    speeds: tuple[int, ...],
    assumed: list[str],
) -> dict[str, Any]:
    """Returns what both kinds of report begin with."""
    totals = {
        "layers": model.layers,
        "tied": model.tied,
        "parameters": model.split_parameters() + model.replicated,
        "replicated_parameters": model.replicated,
    }
    return {
        "model": _sizes(model) | totals,
        "assumed": assumed,
        "sequence_length": flags.seq_length,
        "micro_batch_size": flags.micro_batch_size,
        "device": device,
        "weights": [each / environment.TOP_SPEED for each in speeds] or None,
        "layout_version": LAYOUT_VERSION,
    }


def _show_shards(
    flags: argparse.Namespace, model: ModelSizes, device: str, speeds: tuple[int, ...]
) -> int:
    options = inputs.options_of(flags, model)
    setting = False if speeds else environment.load_balancing()
    balancing_cost = load_balancing.cost_on(device, setting)
    plans, left_out = _plans(model, options, flags, balancing_cost, speeds)
    assumed, from_config = list(model.assumed), inputs.is_from_config(flags)
    if (stages := flags.pipeline_model_parallel_size or 1) > 1:
        assumed.append(f"A rank's figures are the sum over all {stages} pipeline stages.")
    has_stock = any(entry["layers"] == "stock" for entry in plans)
    if has_stock and not from_config and options != inputs.options_of(flags, model, has_te=False):
        assumed.append(_TE_IS_INSTALLED)
    report = _about(flags, model, device, speeds, assumed) | {
        "plans": plans,
        "more_ranks_than_heads": [size for size in flags.tp if size > model.shape.heads],
        "left_out": left_out,
    }
    if flags.plot:
        plot = Path(flags.plot)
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
    speeds: tuple[int, ...],
) -> tuple[list[dict[str, Any]], str | None]:
    """Returns an entry for each TP size, and why it stopped early above the head count, if so."""
    step = Step(
        model.blocks, flags.seq_length, flags.micro_batch_size, model.top_k, model.mtp_layers
    )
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
            plans.append(describe(models[tp], at_this_size, tp, step, balancing_cost, speeds))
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
    del sizes["speeds"]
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
