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
from megatron.core.dist_checkpointing.validation import StrictHandling, parse_strict_flag
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import TensorStorageMetadata

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.hf import norm_keys
from mindspeed_tp.layers.checkpoints import pieces_of
from mindspeed_tp.layout.alternatives import round_up
from mindspeed_tp.layout.record import RECORD, RESHARD_OPTIMIZER
from mindspeed_tp_patches.engine import Call, patch
from mindspeed_tp_patches.formats import chains, optimizers
from mindspeed_tp_patches.formats.resharding import Resharding
from mindspeed_tp_patches.policy import all_ranks, modules
from mindspeed_tp_patches.policy.job import job


@patch(
    "megatron.core.dist_checkpointing.serialization:load",
    reason="It fills a vocabulary of any other size with zeros, is vague about damaged files, and "
    "cannot reshard the optimizer's default format.",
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

    has_record, reshardings = (folder / RECORD).is_file(), []
    with suppress(ValueError):  # Damage is reported below, by all ranks together.
        sharded_state_dict = dict_list_map_outplace(partial(_if_stored, stored), sharded_state_dict)
        read = partial(read_object, folder, metadata())
        optimizers.resolve_orders(sharded_state_dict, stored(), read, has_record)
        reshardings = Resharding.all_in(sharded_state_dict, folder, metadata())
    entries = list(nested_values(sharded_state_dict))
    tensors = [each for each in entries if isinstance(each, ShardedTensor)]
    with suppress(ValueError):
        chains.use_stored_prefixes(entries, stored())
        if any(norm_keys.has_either_name(getattr(each, "key", "")) for each in entries):
            for each in tensors:
                each.key = norm_keys.as_stored(each.key, stored())
    # verl's checkpoints have a `huggingface` folder too, but no tracker.
    is_import = (folder.parent / TEMPLATE_FOLDER).is_dir() and (folder.parent / TRACKER).is_file()
    buffers = _error_of(lambda: _require_same_buffers(tensors, stored, folder))
    report = {
        "ours": has_record or is_import or any(map(pieces_of, entries)),
        "buffers": buffers,
        "vocabulary": _error_of(lambda: _require_same_vocabulary(tensors, stored())),
        "reshards": any(
            each.stored and (buffers or each.has_other_shards()) for each in reshardings
        ),
    }
    group = call.argument("process_group", None)
    # With this option off, a rank may be loading weights alone, and must not wait for the others.
    if validate_access_integrity or reshardings:
        reshards, error = all_ranks.combine("checkpoint", report, _outcome, group)
    else:
        reshards, error = _outcome([report])
    for each in reshardings if reshards and not error else ():
        reading = partial(_reshard, each, folder, stored(), read, group)
        error = error or all_ranks.combine("optimizer", _error_of(reading), all_ranks.first, group)
    if error:
        raise (UnsupportedError if error["is_refusal"] else ValueError)(error["message"])
    if reshards and parse_strict_flag(call.argument("strict")) is StrictHandling.RAISE_ALL:
        # The stored buffers are no longer among the keys that Megatron is asked for.
        return call(sharded_state_dict=sharded_state_dict, strict=StrictHandling.RAISE_UNEXPECTED)
    return call(sharded_state_dict=sharded_state_dict)


def _reshard(
    resharding: Resharding,
    folder: Path,
    stored: dict[str, Any],
    read: Callable[[str], Any],
    group: ProcessGroup | None,
) -> None:
    groups = next(iter(resharding.stored.settings.values()))["optimizer"]["param_groups"]
    optimizer, has_record = resharding.optimizers[0], (folder / RECORD).is_file()
    try:
        resharding.load(
            optimizers.is_in_local_order(optimizer, groups, stored, read, has_record), group
        )
    except UnsupportedError as error:
        raise UnsupportedError(
            f"The optimizer in {folder} is in the per-rank format of another layout, and cannot be "
            f"resharded, because {error}. The model, its spec, its precision and its frozen "
            f"parameters must be the same. {RESHARD_OPTIMIZER}"
        ) from error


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


def _outcome(reports: list[dict[str, Any]]) -> tuple[bool, dict[str, Any] | None]:
    """Returns whether the ranks reshard the optimizer, and the error to raise, if any."""
    reshards = any(each["reshards"] for each in reports)
    kinds = [] if reshards else ["buffers"]
    if any(each["ours"] for each in reports):  # Stock may load its own with any vocabulary.
        kinds.append("vocabulary")
    return reshards, all_ranks.first([each[kind] for kind in kinds for each in reports])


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
