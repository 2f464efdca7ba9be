"""Reads the flags that place layers on pipeline stages, and counts each stage's layers."""

from __future__ import annotations

import argparse
import re
from typing import NamedTuple

from mindspeed_tp.cli.text import positive
from mindspeed_tp.layout import patterns
from mindspeed_tp.layout.limits import MAX_LAYERS, require_at_most
from mindspeed_tp.layout.stages import layers_by_stage

_ENDS = ("--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers")
_VIRTUAL = ("--num-layers-per-virtual-pipeline-stage", "--num-virtual-stages-per-pipeline-rank")


class Placement(NamedTuple):
    """What the user has said of the stages. By default, the layers are spread evenly."""

    first: int | None = None
    last: int | None = None
    #: Whether the embedding and the loss each count as a layer.
    embedding: bool = False
    loss: bool = False
    #: The layers of each stage, virtual ones too, from a layout or a hybrid's pattern.
    listed: tuple[int, ...] = ()
    is_virtual: bool = False

    @classmethod
    def of_flags(cls, flags: argparse.Namespace) -> Placement:
        pattern = patterns.of_settings(flags).partition(patterns.MTP)[0]
        listed = tuple(map(len, pattern.split("|"))) if "|" in pattern else ()
        if layout := flags.pipeline_model_parallel_layout:
            listed = tuple(stage.count("t") for stage in _written_out(layout).split("|"))
        virtual = (
            flags.num_layers_per_virtual_pipeline_stage
            or (flags.num_virtual_stages_per_pipeline_rank or 1) > 1
            or len(listed) > (flags.pipeline_model_parallel_size or 1)
        )
        return cls(
            flags.decoder_first_pipeline_num_layers,
            flags.decoder_last_pipeline_num_layers,
            flags.account_for_embedding_in_pipeline_split,
            flags.account_for_loss_in_pipeline_split,
            listed,
            bool(virtual),
        )

    @property
    def is_given(self) -> bool:
        return self != Placement()

    def counts(self, layers: int, pp: int) -> list[int]:
        """Returns each pipeline rank's layers."""
        if self.listed:
            counts = [sum(self.listed[rank::pp]) for rank in range(pp)]
        elif self.first or self.last:
            first, last = ([each] if each else [] for each in (self.first, self.last))
            middle = pp - len(first + last)
            counts = first + [(layers - sum(first + last)) // max(middle, 1)] * middle + last
        else:
            counts = layers_by_stage(layers, pp, embedding=self.embedding, loss=self.loss)
        if len(counts) != pp or sum(counts) != layers or min(counts) < 0:
            raise ValueError(
                f"The flags that place the layers give the stages {counts}, but there are {layers} "
                f"layers on {pp} stages. Correct those flags, or leave them out."
            )
        return counts


def _written_out(layout: str) -> str:
    """Expands the repeats in Megatron's notation, such as `Et*3|(tt|)*2L`."""

    def repeated(found: re.Match[str]) -> str:
        require_at_most(MAX_LAYERS, int(found[2]), "A repeat in the pipeline's layout")
        return found[1] * int(found[2])

    layout = re.sub(r"\(([^)]+)\)\*(\d+)", repeated, layout)
    return re.sub(r"(.)\*(\d+)", repeated, layout)


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("How the layers are placed, for --devices with --pp")
    for flag in (*_ENDS, *_VIRTUAL):
        group.add_argument(flag, type=positive, metavar="N")
    for end in ("embedding", "loss"):
        group.add_argument(f"--account-for-{end}-in-pipeline-split", action="store_true")
    group.add_argument("--pipeline-model-parallel-layout", metavar="LAYOUT")
