"""Writes the layout into a checkpoint's folder, and checks it before per-rank files are loaded."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout import axes
from mindspeed_tp.layout.model import ModelLayout
from mindspeed_tp.layout.planner import LAYOUT_VERSION
from mindspeed_tp.layout.split import Split

RECORD = "mindspeed_tp_layout.json"
#: A key in an optimizer's parameter groups. It says that the state is in the order of TE's spec.
ORDER_KEY = "mindspeed_tp_in_tes_order"
#: The key of the layout's version, in those groups and in the metadata of a `state_dict()`.
VERSION_KEY = "mindspeed_tp_layout_version"
#: What to do about per-rank files that do not fit, and about a per-rank optimizer alone.
CONVERT_WEIGHTS = (
    "Resume with the flags that saved it. To change them, first add --ckpt-convert-format "
    "torch_dist --ckpt-convert-save FOLDER --dist-ckpt-optim-fully-reshardable for one run. If "
    "only the optimizer differs, --no-load-optim leaves it behind."
)
RESHARD_OPTIMIZER = (
    "Resume with the flags that saved it, and save once with --dist-ckpt-optim-fully-reshardable; "
    "or add --no-load-optim to load the weights alone."
)
#: The axes that have another name in the record.
_STORED_NAMES = {
    axes.EXPERTS: "expert_counts",
    axes.EXPERT_WIDTH: "experts",
    axes.SHARED_EXPERT_WIDTH: "shared_experts",
    axes.QUERY_LATENT: "latent_query_down",
    axes.KV_LATENT: "latent_key_value_down",
}
#: For each parameter, by its name without layer or expert numbers: each rank's `[start, stop]`s.
Shards = Mapping[str, list[list[list[int]]]]


def write(
    folder: Path, layout: ModelLayout, shards: Shards, *, weights: bool, optimizer: bool
) -> None:
    """Writes the record. `weights` and `optimizer` say whether each is stored per rank."""
    record = {
        "layout_version": LAYOUT_VERSION,
        "per_rank": {"weights": weights, "optimizer": optimizer},
        "shards": _uneven(layout.ranks, _main_splits(layout)),
        "splits": {name: split.sizes for name, split in _all_splits(layout).items()},
        "parameters": shards,
    }
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{RECORD}.partial"
    partial.write_text(json.dumps(record))
    partial.rename(folder / RECORD)


def require_same(folder: Path, layout: ModelLayout | None, shards: Shards, ranks: int) -> None:
    """Raises if the weights are stored per rank, and were split in another way."""
    ours = _uneven(ranks, _all_splits(layout) if layout else {})
    if not (folder / RECORD).is_file():
        # Stock's layers wrote it. Megatron checks the TP size; even shards follow from that.
        if any(folder.glob("mp_rank_*")):
            _require_equal(folder, _uneven(ranks, {}), ours)
        return
    record = json.loads((folder / RECORD).read_text())
    if not record["per_rank"]["weights"]:
        return
    if record["layout_version"] > LAYOUT_VERSION:
        raise UnsupportedError(
            f"{folder} is in a per-rank format of layout version {record['layout_version']}, but "
            f"this mindspeed-tp has version {LAYOUT_VERSION}. Resume with the one that saved it."
        )
    if "splits" in record:
        splits = {name: Split(tuple(sizes)) for name, sizes in record["splits"].items()}
        saved = _uneven(record["shards"]["tp"], splits)
    else:  # from 0.1.0
        saved, ours = record["shards"], _uneven(ranks, _main_splits(layout))
    if record["layout_version"] == 1 and "vocabulary" in ours:
        # The rows of the vocabulary, and of any layer with the same split, move as they are loaded.
        for name in [name for name in ours if ours[name] == ours["vocabulary"] and name in saved]:
            if name not in ("qkv", "ffn") and sum(saved[name]) == sum(ours[name]):
                saved[name] = ours[name]
    _require_equal(folder, saved, ours)
    for name, saved_shards in record.get("parameters", {}).items():
        if name in shards:
            _require_equal(folder, {name: saved_shards}, {name: shards[name]})


def needs_uneven_shards(folder: Path, ranks: int, with_optimizer: bool) -> bool:
    """Whether per-rank files are to be loaded that only the unaligned layers fit."""
    if not (folder / RECORD).is_file():
        return False
    record = json.loads((folder / RECORD).read_text())
    shards, per_rank = record["shards"], record["per_rank"]
    is_per_rank = per_rank["weights"] or (per_rank["optimizer"] and with_optimizer)
    return is_per_rank and shards["tp"] == ranks and len(shards) > 1


def _main_splits(layout: ModelLayout | None) -> dict[str, Split]:
    """Returns the splits under the record's key `shards`, which every release has written."""
    if layout is None:
        return {}
    others = (axis for axis in (axes.FFN, axes.VOCABULARY) if axis in layout.splits)
    return {"qkv": layout.attention.qkv} | {axis: layout[axis] for axis in others}


def _all_splits(layout: ModelLayout) -> dict[str, Split]:
    """Returns the splits under the record's key `splits`, which 0.1.0 did not write."""
    splits = {_STORED_NAMES.get(axis, axis): split for axis, split in layout.splits.items()}
    if not layout.shape.has_dense_mlp:
        del splits[axes.FFN]
    return splits | layout.attention_widths()


def _uneven(ranks: int, splits: Mapping[str, Split]) -> dict[str, Any]:
    """Returns the TP size and the uneven splits. Even ones follow from the TP size."""
    return {"tp": ranks, **{name: list(s.sizes) for name, s in splits.items() if not s.even}}


def _require_equal(folder: Path, saved: dict[str, object], ours: dict[str, object]) -> None:
    if saved != ours:
        raise UnsupportedError(
            f"{folder} is in a per-rank format, with the layout {saved}, but this run has "
            f"{ours}. {CONVERT_WEIGHTS}"
        )
