"""`--save` and `--load`: what is kept beside Megatron's own files, and checked on the way back."""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from typing import Any

from mindspeed_tp import environment
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.planner import LAYOUT_VERSION
from mindspeed_tp_patches.engine.registry import Original, bind, patch
from mindspeed_tp_patches.policy import choice

CHECKPOINTING = "megatron.training.checkpointing"
RECORD = "mindspeed_tp_layout.json"


@patch(
    f"{CHECKPOINTING}:save_checkpoint",
    reason="Records the layout, and passes on an imported model's config and tokenizer.",
)
def save(original: Original, *args: Any, **kwargs: Any) -> Any:
    arguments, flags = bind(original, *args, **kwargs).arguments, _flags()
    folder = Path(str(flags.save), f"iter_{arguments['iteration']:07d}")
    first = environment.is_first_rank()
    # The legacy format cannot resume without its record, so that goes before Megatron's tracker.
    # The distributed formats want an empty folder.
    early = flags.ckpt_format == "torch" and not arguments.get("non_persistent_ckpt")
    if first and early:
        _write_record(folder, arguments["model"], flags)
    if first and not arguments.get("non_persistent_ckpt"):
        _pass_on_pattern(flags)  # Afterwards, a --load of this folder would hide the import.
    result = original(*args, **kwargs)
    if first and folder.is_dir() and not early:
        _write_record(folder, arguments["model"], flags)
    return result


def _write_record(folder: Path, chunks: list[Any], flags: Any) -> None:
    if choice.layout_in(*chunks):
        record = {
            "layout_version": LAYOUT_VERSION,
            "per_rank": {
                "weights": flags.ckpt_format == "torch",
                "optimizer": _optimizer_is_per_rank(flags),
            },
            "shards": _shards(chunks, flags),
        }
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{RECORD}.partial"
        partial.write_text(json.dumps(record))
        partial.rename(folder / RECORD)


@patch(f"{CHECKPOINTING}:load_checkpoint", reason="Refuses per-rank files of another layout.")
def load(original: Original, *args: Any, **kwargs: Any) -> Any:
    arguments, flags = bind(original, *args, **kwargs).arguments, _flags()
    root, starts_afresh = getattr(flags, arguments.get("load_arg", "load")), flags.finetune
    if not _latest(root):
        root, starts_afresh = flags.pretrained_checkpoint, True
    if folder := _latest(root, getattr(flags, "ckpt_step", None)):
        chunks = arguments.get("ddp_model") or arguments["model"]
        _require_same_layout(
            folder, _shards(chunks, flags), not (starts_afresh or flags.no_load_optim)
        )
    return original(*args, **kwargs)


def _require_same_layout(folder: Path, shards: dict[str, Any], with_optimizer: bool) -> None:
    if (folder / RECORD).is_file():
        record = json.loads((folder / RECORD).read_text())
        saved, kinds = record["shards"], record["per_rank"]
        per_rank = kinds["weights"] or (kinds["optimizer"] and with_optimizer)
    else:  # Stock's layers wrote it. Megatron checks the TP size; even shards follow from that.
        saved = {"tp": shards["tp"]}
        per_rank = any(folder.glob("mp_rank_*"))
    if per_rank and saved != shards:
        raise UnsupportedError(
            f"{folder} is in a per-rank format, with the layout {saved}, but this run has "
            f"{shards}. Resume at that layout, and save as torch_dist with a fully_reshardable "
            "optimizer. If only the optimizer is per rank, --no-load-optim leaves it behind."
        )


def _shards(chunks: list[Any], flags: Any) -> dict[str, Any]:
    """The sizes of the shards that are not stock's."""
    shards: dict[str, Any] = {"tp": flags.tensor_model_parallel_size}
    if layout := choice.layout_in(*chunks):
        splits = {
            "qkv": layout.attention.qkv.split,
            "ffn": layout.ffn,
            "vocabulary": layout.vocabulary,
        }
        shards |= {name: list(s.sizes) for name, s in splits.items() if s and not s.even}
    return shards


def _optimizer_is_per_rank(flags: Any) -> bool:
    return flags.use_distributed_optimizer and not flags.dist_ckpt_optim_fully_reshardable


def _latest(root: str | None, iteration: int | None = None) -> Path | None:
    tracker = Path(str(root), "latest_checkpointed_iteration.txt")
    if root is None or not tracker.is_file():
        return None
    latest = str(iteration or tracker.read_text().strip())
    return tracker.parent / (f"iter_{int(latest):07d}" if latest.isdecimal() else latest)


@patch(
    "megatron.training.training:train",
    reason="Refuses a --save folder that has another model's config and tokenizer.",
)
def train(original: Original, *args: Any, **kwargs: Any) -> Any:
    from mindspeed_tp.checkpoint import pattern_folder

    flags = _flags()
    if flags.save:
        pattern_folder.require_one_model(_loaded_folder(flags), Path(flags.save))
    return original(*args, **kwargs)


def _pass_on_pattern(flags: Any) -> None:
    from mindspeed_tp.checkpoint import pattern_folder

    if loaded := _loaded_folder(flags):
        pattern_folder.pass_on(loaded, Path(flags.save))


def _loaded_folder(flags: Any) -> Path | None:
    for root in (flags.load, flags.pretrained_checkpoint):
        if _latest(root):
            return Path(root)
    return None


def _flags() -> Any:
    return importlib.import_module("megatron.training").get_args()
