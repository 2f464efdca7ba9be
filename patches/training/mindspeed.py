"""MindSpeed's launch scripts: their command line is translated before Megatron's parser sees it."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial

import torch

from mindspeed_tp import environment
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.mindspeed_flags.line import Line
from mindspeed_tp.mindspeed_flags.translation import Translation, translate, without_choices
from mindspeed_tp_patches.engine import Call, patch, temporary
from mindspeed_tp_patches.policy.job import job
from mindspeed_tp_patches.training import imported, model_flags

Provider = Callable[[ArgumentParser], ArgumentParser]
_LOOKS_AHEAD = "Parses the command line early, and stops at a choice that only MindSpeed has."


@patch(
    "megatron.training.arguments:parse_args",
    reason="Takes MindSpeed's flags, and those of imported models.",
)
def parse(call: Call, extra_args_provider: Provider | None, ignore_unknown_args: bool) -> Namespace:
    def translating(parser: ArgumentParser) -> ArgumentParser:
        # After the script has added its own flags, which keep their meaning.
        parser = extra_args_provider(parser) if extra_args_provider else parser
        model_flags.add_missing(parser)
        if not ignore_unknown_args:  # Those may be meant for another parser.
            vars(parser)["parse_args"] = partial(_parse, parser, parser.parse_args)
        return parser

    return call(extra_args_provider=translating)


@patch("megatron.training.inprocess_restart:maybe_wrap_for_inprocess_restart", reason=_LOOKS_AHEAD)
@patch("megatron.training.ft_integration:setup", reason=_LOOKS_AHEAD)
def look_ahead(call: Call) -> object:
    """Hides MindSpeed's choices from early parsers, which read only their own flags."""
    with temporary.attributes(sys, argv=[sys.argv[0], *without_choices(sys.argv[1:])]):
        return call()


def _parse(parser: ArgumentParser, parse_args: Callable[[Sequence[str]], Namespace]) -> Namespace:
    known = {
        flag.removeprefix("--"): action.choices and list(map(str, action.choices))
        for flag, action in parser._option_string_actions.items()
    }
    found = translate(sys.argv[1:], known)  # type: ignore[arg-type]
    job.of_mindspeed = found.taken
    if not found.taken:
        if imported.holds_weights(folder := Line(found.words).text("load")):
            environment.warn_once_per_job(
                f"mindspeed-tp WARNING: Megatron cannot load the Hugging Face model in {folder}. "
                f"To start from it, add --{imported.FLAG}."
            )
        return parse_args(found.words)
    source = imported.source(Line(found.words), found)
    if found.refused:
        raise UnsupportedError(found.refusal())
    args = parse_args(found.words)
    _report(found)
    if found.taken.keys() & {"npu-deterministic", "use-deter-comp"}:
        _be_deterministic()
    if source:
        imported.load_from(source, args, " ".join(found.taken.get("mg-save-dir", [])))
    return args


def _report(found: Translation) -> None:
    sentences = []
    if idle := found.same_maths + found.saved_memory:
        sentences.append(f"mindspeed-tp computes the same without MindSpeed's {', '.join(idle)}.")
    if found.saved_memory:
        sentences.append(
            f"WARNING: {', '.join(found.saved_memory)} saved memory there. If it runs out, use "
            "--recompute-granularity, --use-distributed-optimizer or --optimizer-cpu-offload."
        )
    is_one_node = os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE")
    if "no-shared-storage" in found.taken and not is_one_node:
        sentences.append("WARNING: all nodes must see the same --data-cache-path and --save.")
    if sentences:
        environment.warn_once_per_job(" ".join(sentences))


def _be_deterministic() -> None:
    """Turns on determinism without --deterministic-mode, which refuses --use-flash-attn."""
    os.environ.update(HCCL_DETERMINISTIC="true", CLOSE_MATMUL_K_SHIFT="1")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
