"""Reads the job that `plan` is asked about: from a config, from Megatron's flags, or from both."""

from __future__ import annotations

import argparse
from collections.abc import Collection
from dataclasses import replace

from mindspeed_tp.cli.plan import hf_config, megatron_flags, refused_flags
from mindspeed_tp.cli.plan.layouts import job, placement
from mindspeed_tp.cli.plan.layouts.job import HARDWARE, Parallel, Training
from mindspeed_tp.cli.plan.layouts.search import Search
from mindspeed_tp.cli.text import positive
from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.layout import cost, limits, patterns
from mindspeed_tp.layout.options import Options


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that describe a job."""
    parser.add_argument("--micro-batch-size", type=positive, default=1, metavar="N")
    parser.add_argument(
        "--seq-length",
        type=positive,
        default=cost.REFERENCE_LENGTH,
        metavar="N",
        help="for the predictions, and for --sequence-parallel (%(default)s)",
    )
    parser.add_argument(
        "--unaligned-linear",
        action="store_true",
        help="show the unaligned layers even where all sizes divide",
    )
    job.add_flags(parser)
    placement.add_flags(parser)
    megatron_flags.add_to(parser)
    refused_flags.add_to(parser)


def is_from_config(flags: argparse.Namespace) -> bool:
    # In a whole command line, what looks like a MODEL is the script, or the value of a flag.
    return flags.model is not None and not (megatron_flags.of_model(flags) and flags.other_flags)


def model_of(flags: argparse.Namespace) -> ModelSizes:
    for flag, size in {
        "--seq-length": flags.seq_length,
        "--micro-batch-size": flags.micro_batch_size,
    }.items():
        limits.require_at_most(limits.MAX_WIDTH, size, flag)
    if not is_from_config(flags):
        model = megatron_flags.model_of(flags)
    elif sizes := megatron_flags.of_model(flags):
        raise ValueError(
            f"Give either {flags.model} or Megatron's flags for the model ({', '.join(sizes)}), "
            "not both. Flags for its training may go with either."
        )
    else:
        model = hf_config.from_config(flags.model, flags.text_only)
    limits.check_heads(model.shape.heads, model.shape.groups)
    for mixer in model.shape.mixers:
        mixer.check()
    return model


def options_of(flags: argparse.Namespace, model: ModelSizes, has_te: bool = True) -> Options:
    options = replace(
        megatron_flags.options_of(flags, has_te), unused=patterns.unused_by(model.pattern)
    )
    # A config's vocabulary stays as it is, since import-hf fixes it with --padded-vocab-size.
    return replace(options, vocabulary_multiple=None) if is_from_config(flags) else options


def search_of(
    flags: argparse.Namespace,
    model: ModelSizes,
    device: str,
    has_te: bool,
    **sizes: Collection[int],
) -> Search:
    """Prepares to rank the job's layouts. `sizes` limit them, under the names of `Parallel`."""

    def options_for(sized: ModelSizes, parallel: Parallel) -> Options:
        at_size = argparse.Namespace(**vars(flags) | {"context_parallel_size": parallel.cp})
        options = replace(options_of(at_size, model, has_te), weighs_tokens=not has_te)
        return refused_flags.with_refused(options, at_size, sized, parallel.tp)

    training = Training.of_flags(flags, device, is_from_config(flags))
    placed = placement.Placement.of_flags(flags)
    if placed.is_given and len(sizes.get("pp", ())) != 1:
        raise ValueError("Flags that place the layers on stages need the PP size. Give --pp.")
    return Search(model, training, HARDWARE[device], options_for, sizes, placed)


def has_experts_with_biases(flags: argparse.Namespace, model: ModelSizes) -> bool:
    has_biases = model.fields.get("add_bias_linear", not is_from_config(flags))
    return bool(model.shape.experts and has_biases and not flags.disable_bias_linear)
