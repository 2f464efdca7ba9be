"""Checks that a distributed checkpoint fits the model before it is loaded, and adapts its keys."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
)
from torch.distributed.checkpoint import TensorStorageMetadata

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf import norm_keys
from mindspeed_tp.layers.checkpoints import pieces_of
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.record import RECORD, RESHARD_OPTIMIZER
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.formats import optimizers
from mindspeed_tp_patches.policy import all_ranks, modules
from mindspeed_tp_patches.policy.job import job


@patch(
    "megatron.core.dist_checkpointing.serialization:load",
    reason="It fills a vocabulary of any other size with zeros, and is vague about damaged files.",
)
def load(
    call: Call, sharded_state_dict: dict, checkpoint_dir: str, validate_access_integrity: bool
) -> object:
    folder = Path(str(checkpoint_dir))
    if not (folder / ".metadata").is_file():
        return call()
    from mindspeed_tp.checkpoint.convert import TEMPLATE_FOLDER
    from mindspeed_tp.checkpoint.torch_dist import TRACKER, read_metadata, read_object

    metadata = cache(partial(read_metadata, folder))

    def stored() -> dict[str, Any]:
        return metadata().state_dict_metadata

    with suppress(ValueError):  # Damage is reported below, by all ranks together.
        sharded_state_dict = dict_list_map_outplace(partial(_if_stored, stored), sharded_state_dict)
        read = partial(read_object, folder, metadata())
        optimizers.resolve_orders(sharded_state_dict, stored(), read, (folder / RECORD).is_file())
    entries = list(nested_values(sharded_state_dict))
    tensors = [each for each in entries if isinstance(each, ShardedTensor)]
    if any(norm_keys.has_either_name(getattr(each, "key", "")) for each in entries):
        with suppress(ValueError):
            for each in tensors:
                each.key = norm_keys.as_stored(each.key, stored())
    # verl's checkpoints have a `huggingface` folder too, but no tracker.
    is_import = (folder.parent / TEMPLATE_FOLDER).is_dir() and (folder.parent / TRACKER).is_file()
    ours = (folder / RECORD).is_file() or is_import
    ours = ours or any(map(pieces_of, entries))
    report = {
        "ours": ours,
        "buffers": _error_of(lambda: _require_same_buffers(tensors, stored, folder)),
        "vocabulary": _error_of(lambda: _require_same_vocabulary(tensors, stored())),
    }
    # With this option off, a rank may be loading alone, and must not wait for the others.
    if validate_access_integrity:
        error = all_ranks.combine(
            "checkpoint", report, _first_error, call.argument("process_group", None)
        )
    else:
        error = _first_error([report])
    if error:
        raise (UnsupportedError if error["is_refusal"] else ValueError)(error["message"])
    return call(sharded_state_dict=sharded_state_dict)


def _if_stored(stored: Callable[[], dict[str, Any]], wanted: Any) -> object:
    """Skips an extra state that the checkpoint lacks: TE's layers and the local ones differ."""
    is_extra = isinstance(wanted, ShardedObject) and wanted.key.endswith("_extra_state")
    is_absent = is_extra and wanted.unique_key not in stored()
    return LocalNonpersistentObject(None) if is_absent else wanted


def _error_of(check: Callable[[], None]) -> dict[str, object] | None:
    try:
        check()
    except (ValueError, UnsupportedError) as error:
        return {"is_refusal": isinstance(error, UnsupportedError), "message": str(error)}
    return None


def _first_error(reports: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Picks the error to raise. A stock checkpoint on stock's layers may have any vocabulary."""
    kinds = ("buffers", "vocabulary") if any(each["ours"] for each in reports) else ("buffers",)
    return all_ranks.first([each[kind] for kind in kinds for each in reports])


def _require_same_buffers(
    tensors: list[ShardedTensor], stored: Callable[[], dict[str, Any]], folder: Path
) -> None:
    """Raises if the optimizer's flat buffers (`dp_reshardable`) were saved with other sizes."""
    for shard in tensors:
        if ".gbuf_idx_" in shard.key and not shard.allow_shape_mismatch:
            found = stored().get(shard.key)
            if found is None or tuple(found.size) != shard.global_shape:
                raise UnsupportedError(
                    f"The optimizer in {folder} is not in this job's per-rank format: {shard.key} "
                    f"has {found.size[0] if found else 'no'} values there, and "
                    f"{shard.global_shape[0]} here. {RESHARD_OPTIMIZER} In a program of your own, "
                    "save with metadata={'distrib_optim_sharding_type': 'fully_reshardable'}."
                )


def _require_same_vocabulary(tensors: list[ShardedTensor], stored: dict[str, Any]) -> None:
    for shard in tensors:
        if shard.allow_shape_mismatch and shard.key in stored and ".gbuf_idx_" not in shard.key:
            _require_padding_only(shard, stored[shard.key])


def _require_padding_only(shard: ShardedTensor, stored: TensorStorageMetadata) -> None:
    """Raises unless the two vocabularies differ only by Megatron's padding for some TP size."""
    if shard.global_shape == tuple(stored.size):
        return
    (rows, *rest), (stored_rows, *stored_rest) = shard.global_shape, stored.size
    group = modules.tp_group(None)
    ranks = len(stored.chunks) if stored_rows > rows else group.size() if group else 1
    unit = job.vocabulary_multiple
    paddings = {round_up(min(rows, stored_rows), n) for n in (1, ranks, unit, unit * ranks)}
    if rows < stored_rows == job.vocabulary_of_same_tokenizer:
        paddings.add(stored_rows)  # A resumed run may have kept the padding of any TP size.
    if rest != stored_rest or max(rows, stored_rows) not in paddings:
        raise ValueError(
            f"{shard.key} is {tuple(stored.size)} in the checkpoint and {(rows, *rest)} in the "
            "model, and padding for another TP size does not explain that. If it is the same "
            f"model, build it with --padded-vocab-size {stored_rows}."
        )
