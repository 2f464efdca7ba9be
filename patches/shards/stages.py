"""Gives a pipeline whose stages do not divide the layers a layout, where stock would fail."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

from mindspeed_tp.environment import warn_without_repeating
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.stages import as_layout, as_pattern, layers_by_stage
from mindspeed_tp_patches.engine import Call, patch, versions

#: The fields and flags with which a user places the layers, or has other kinds of layer.
_OWN_PLACEMENT = [
    "pipeline_model_parallel_layout",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "decoder_num_layers",
    "is_hybrid_model",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
]


def _layout_for(settings: Any, chunks: int) -> str | None:
    """Returns the layout for a config or flags, if they need one. It replaces two of them."""
    ranks, layers = settings.pipeline_model_parallel_size, settings.num_layers
    if ranks == 1 or not layers or any(getattr(settings, name, None) for name in _OWN_PLACEMENT):
        return None
    embedding = settings.account_for_embedding_in_pipeline_split
    loss = settings.account_for_loss_in_pipeline_split
    each, spare = divmod(layers + embedding + loss, ranks * chunks)
    if spare == 0 or each == 0:  # They divide, or are too few to give each stage one.
        return None
    counts = layers_by_stage(layers, ranks * chunks, embedding=embedding, loss=loss)
    settings.account_for_embedding_in_pipeline_split = False
    settings.account_for_loss_in_pipeline_split = False
    _report(counts)
    return as_layout(counts, settings.mtp_num_layers or 0)


def _report(counts: list[int]) -> None:
    warn_without_repeating(
        f"mindspeed-tp splits {sum(counts)} layers over {len(counts)} pipeline stages as {counts}."
    )


def pattern_with_stages(pattern: str, config: TransformerConfig) -> str:
    """Marks the stages in a hybrid's pattern, if stock needs that and the user has not done it."""
    chunks, layers = config.virtual_pipeline_model_parallel_size or 1, config.num_layers
    stages = config.pipeline_model_parallel_size * chunks
    ends = config.num_layers_in_first_pipeline_stage, config.num_layers_in_last_pipeline_stage
    if layers % stages and not versions.PATTERN_HAS_STAGES_AND_MTP.hold():
        raise UnsupportedError(
            f"This Megatron would build only {layers // stages * stages} of a hybrid's {layers} "
            f"layers on {stages} pipeline stages. Use megatron-core 0.17 or newer, or a number of "
            "stages that divides the layers."
        )
    if "|" in pattern or any(ends) or layers < stages or not (layers % stages or chunks > 1):
        return pattern
    counts = layers_by_stage(layers, stages, embedding=False, loss=False)
    _report(counts)
    return as_pattern(pattern, counts)


def lay_out_config(config: TransformerConfig) -> None:
    if layout := _layout_for(config, config.virtual_pipeline_model_parallel_size or 1):
        ranks = config.pipeline_model_parallel_size
        config.pipeline_model_parallel_layout = PipelineParallelLayerLayout.from_str(layout, ranks)


def before_validation(config: TransformerConfig) -> None:
    """With these options stock checks the layers at once. Other configs may never build a block."""
    ends = config.account_for_embedding_in_pipeline_split, config.account_for_loss_in_pipeline_split
    if config.virtual_pipeline_model_parallel_size or any(ends):
        lay_out_config(config)


def lay_out_flags(flags: Namespace) -> None:
    ranks, in_a_chunk = (
        flags.pipeline_model_parallel_size,
        flags.num_layers_per_virtual_pipeline_stage,
    )
    if in_a_chunk and flags.num_layers and ranks > 1:
        layers = flags.num_layers + flags.account_for_embedding_in_pipeline_split
        chunks, spare = divmod(
            layers + flags.account_for_loss_in_pipeline_split, in_a_chunk * ranks
        )
        if spare and (chunks + 1) * ranks > flags.num_layers:
            raise UnsupportedError(
                f"{flags.num_layers} layers in chunks of {in_a_chunk} leave some of {ranks} "
                "pipeline ranks a chunk with no layer. Raise "
                "--num-layers-per-virtual-pipeline-stage."
            )
        if spare:
            warn_without_repeating(
                f"mindspeed-tp takes {chunks + 1} chunks a rank, of at most {in_a_chunk} layers."
            )
            flags.num_virtual_stages_per_pipeline_rank = chunks + 1
            flags.num_layers_per_virtual_pipeline_stage = None
    if layout := _layout_for(flags, flags.num_virtual_stages_per_pipeline_rank or 1):
        flags.pipeline_model_parallel_layout = layout
        flags.num_virtual_stages_per_pipeline_rank = None


@patch(
    "megatron.core.transformer.transformer_block:get_num_layers_to_build",
    reason="It needs layers that divide by the pipeline's stages.",
)
def layers_to_build(call: Call, config: TransformerConfig) -> int:
    lay_out_config(config)
    return call()
