"""Megatron's distributed checkpoints, where they work out even offsets of their own."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers.shard_descriptions import Placement
from mindspeed_tp.layers.sharded import ShardedLayer
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice
from mindspeed_tp_patches.stand_ins import norm_keys
from mindspeed_tp_patches.training.checkpoints import RECORD


@patch(
    "megatron.core.transformer.mlp:apply_swiglu_sharded_factory",
    reason="It places gate and up at even offsets.",
)
def gate_and_up(original: Original, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(original, *args, **kwargs).arguments
    described = arguments["original_sh_ten"]
    if not _is_ours(described):
        return original(*args, **kwargs)
    if arguments["singleton_local_shards"]:
        return replace(described, build_fn=replace(described.build_fn, suffixes=("_w", "_v")))
    return described


@patch(
    "megatron.core.models.common.language_module.language_module"
    ":LanguageModule.tie_embeddings_and_output_weights_state_dict",
    reason="It places the last stage's copy of a tied embedding at an even offset.",
)
def tied_copy(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    arguments = bind(original, model, *args, **kwargs).arguments
    described, key = arguments["sharded_state_dict"], arguments["output_layer_weight_key"]
    if key in described:
        layer = choice.inside_wrappers(model.output_layer, ShardedLayer)
        if isinstance(layer, ShardedLayer):
            described[key] = layer.describe_shard(described[key], "weight")


@patch(
    "megatron.core.dist_checkpointing.serialization:load",
    reason="It fills a vocabulary of any other size with zeros, and is vague about damaged files.",
)
def load(original: Original, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(original, *args, **kwargs).arguments
    folder, shards = Path(str(arguments["checkpoint_dir"])), arguments["sharded_state_dict"]
    if not (folder / ".metadata").is_file():
        return original(*args, **kwargs)
    from mindspeed_tp.checkpoint.convert import PATTERN_FOLDER
    from mindspeed_tp.checkpoint.torch_dist import read_metadata

    @cache
    def stored() -> dict[str, Any]:
        return read_metadata(folder).state_dict_metadata

    def of_all_ranks(value: Any) -> list[Any]:
        # Without this check of Megatron's, a rank may be loading alone.
        if not (arguments["validate_access_integrity"] and dist.is_initialized()):
            return [value]
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    described = list(nested_values(shards))
    tensors = [each for each in described if isinstance(each, ShardedTensor)]
    if any(norm_keys.has_either_name(getattr(each, "key", "")) for each in described):
        with suppress(ValueError):  # Damage is reported below, by all ranks together.
            for each in tensors:
                each.key = norm_keys.as_stored(each.key, stored())
    ours = (folder / RECORD).is_file() or (folder.parent / PATTERN_FOLDER).is_dir()
    if any(of_all_ranks(ours or any(map(_is_ours, described)))):
        problem = None
        try:
            _require_fit(described, stored(), folder)
        except (ValueError, UnsupportedError) as error:
            problem = error
        if first := next(filter(None, of_all_ranks(problem)), None):
            raise first
    return original(*args, **kwargs)


def _is_ours(described: Any) -> bool:
    return isinstance(getattr(described, "build_fn", None), Placement)


def _require_fit(described: list[Any], stored: dict[str, Any], folder: Path) -> None:
    # `dp_reshardable` stores each model-parallel rank's flat buffers.
    per_rank = any(".gbuf_idx_" in key for key in stored)
    for shard in (each for each in described if isinstance(each, ShardedTensor)):
        found = stored.get(shard.key)
        if per_rank and ".gbuf_idx_" in shard.key:
            if found is None or tuple(found.size) != shard.global_shape:
                raise UnsupportedError(
                    f"The optimizer in {folder} is in a per-rank format, of another layout. Resume "
                    "at that layout and save it as fully_reshardable, or load the weights alone."
                )
        elif found is not None and shard.allow_shape_mismatch:
            _require_padding_only(shard, found)


def _require_padding_only(shard: Any, stored: Any) -> None:
    """The larger vocabulary must be the smaller one, padded as Megatron pads for some TP size."""
    (rows, *rest), (stored_rows, *stored_rest) = shard.global_shape, stored.size
    group = choice.tp_group(None)
    ranks = len(stored.chunks) if stored_rows > rows else group.size() if group else 1
    unit = choice.flags.vocabulary_multiple
    paddings = {round_up(min(rows, stored_rows), n) for n in (1, ranks, unit, unit * ranks)}
    if rest != stored_rest or max(rows, stored_rows) not in paddings:
        raise ValueError(
            f"{shard.key} is {tuple(stored.size)} in the checkpoint and {(rows, *rest)} in the "
            "model, and padding for another TP size does not explain that. If it is the same "
            f"model, build it with --padded-vocab-size {stored_rows}."
        )
