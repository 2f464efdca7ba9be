"""Reads the flags of the features that uneven shards lack, so `plan` refuses as training does."""

from __future__ import annotations

import argparse
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

from mindspeed_tp.hf.sizes import ModelSizes
from mindspeed_tp.layout import refusals
from mindspeed_tp.layout.options import Options

#: Megatron's older ways to set `cuda_graph_impl`.
_GRAPH_SWITCHES = {"enable_cuda_graph": "local", "external_cuda_graph": "transformer_engine"}
#: The fields that the conditions in `refusals.REFUSED` read, beside their own and the sizes.
_ALSO_READ = ("moe_token_dispatcher_type", *_GRAPH_SWITCHES)
#: Marks a field's attribute among the parsed flags.
_PREFIX = "field:"


def add_to(parser: argparse.ArgumentParser) -> None:
    """Adds a flag for each such field that the parser does not have yet."""
    names = [name for entry in refusals.REFUSED.values() for name in entry.names]
    taken = {action.dest for action in parser._actions}
    for name in dict.fromkeys([*names, *_ALSO_READ]):
        flag = refusals.FLAGS.get(name, name)
        if flag not in taken:
            options = {"dest": _PREFIX + name, "nargs": "*", "help": argparse.SUPPRESS}
            parser.add_argument(f"--{flag.replace('_', '-')}", **options)  # type: ignore[arg-type]


def with_refused(
    options: Options, flags: argparse.Namespace, model: ModelSizes, ranks: int
) -> Options:
    """Returns `options` with the settings that are on for `model` at the TP size `ranks`."""
    fields = {
        name.removeprefix(_PREFIX): _value(words)
        for name, words in vars(flags).items()
        if name.startswith(_PREFIX)
    }
    fields |= {"fp8": flags.fp8, "fp8_recipe": flags.fp8_recipe, "num_moe_experts": None}
    fields["experimental_attention_variant"] = flags.experimental_attention_variant
    for switch, impl in _GRAPH_SWITCHES.items():
        if fields[switch]:
            fields["cuda_graph_impl"] = impl
    config = SimpleNamespace(**fields | model.fields, tensor_model_parallel_size=ranks)
    return replace(options, refused=(*refusals.refused_settings(config), *options.refused))


def _value(words: list[str] | None) -> object:
    """A flag with no words is a switch."""
    if words is None or len(words) != 1:
        return words == [] or words
    for kind in (int, float):
        with suppress(ValueError):
            return kind(words[0])
    return words[0]
