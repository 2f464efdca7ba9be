"""`--save` and `--load`: what is kept beside Megatron's own files, and checked on the way back."""

from __future__ import annotations

import importlib
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.nn import Module

from mindspeed_tp import environment
from mindspeed_tp.layout import record
from mindspeed_tp_patches.engine import Call, patch, versions
from mindspeed_tp_patches.migration import vocabulary
from mindspeed_tp_patches.policy import modules
from mindspeed_tp_patches.training import model_flags

CHECKPOINTING = "megatron.training.checkpointing"


@patch(
    f"{CHECKPOINTING}:save_checkpoint",
    reason="Records the layout, and passes on an imported model's config and tokenizer.",
)
def save(
    call: Call, iteration: int, model: list[Module], non_persistent_ckpt: bool = False
) -> object:
    flags, first = _flags(), environment.is_first_rank()
    folder = Path(str(flags.save), f"iter_{iteration:07d}")
    # The legacy format cannot resume without its record, so that goes before Megatron's tracker.
    # The distributed formats want an empty folder.
    early = flags.ckpt_format == "torch" and not non_persistent_ckpt
    if first and early:
        _write_record(folder, model, flags)
    if first and not non_persistent_ckpt:
        _pass_on_pattern(flags)  # Afterwards, a --load of this folder would hide the import.
    result = call()
    if first and folder.is_dir() and not early:
        _write_record(folder, model, flags)
    return result


def _write_record(folder: Path, chunks: list[Module], flags: Namespace) -> None:
    if layout := modules.layout_in(*chunks):
        weights = flags.ckpt_format == "torch"
        record.write(folder, layout, weights=weights, optimizer=_optimizer_is_per_rank(flags))


@patch(f"{CHECKPOINTING}:load_checkpoint", reason="Refuses per-rank files of another layout.")
def load(call: Call, ddp_model: list[Module], optimizer: object, load_arg: str = "load") -> object:
    flags = _flags()
    root, starts_afresh = getattr(flags, load_arg), flags.finetune
    if not _latest(root):
        root, starts_afresh = flags.pretrained_checkpoint, True
    folder = _latest(root, getattr(flags, "ckpt_step", None))
    if folder is None:
        return call()
    layout, ranks = modules.layout_in(*ddp_model), flags.tensor_model_parallel_size
    other = record.other_cut(folder, layout)
    with_optimizer = not (starts_afresh or flags.no_load_optim)
    record.require_same(folder, other.layout if other else layout, ranks, with_optimizer)
    with vocabulary.cut_anew(ddp_model, optimizer, other) if other else nullcontext():
        is_distributed = (folder / "metadata.json").is_file()
        if flags.auto_detect_ckpt_format and flags.ckpt_format == "torch" and is_distributed:
            return _load_distributed(call, flags)
        return call()


@patch(
    f"{CHECKPOINTING}:load_args_from_checkpoint",
    reason="--use-checkpoint-args restores the flags that the adaptor adds, too.",
)
def load_flags(call: Call) -> object:
    result = call()
    if isinstance(result, tuple):  # Otherwise the checkpoint has no flags.
        model_flags.restore(*result)
    return result


def _load_distributed(call: Call, flags: Namespace) -> object:
    """Megatron detects the format, but then asks for the tensors in the one that it saves."""
    if "ckpt_format" in call.target.names:
        return call(ckpt_format="torch_dist")
    flags.ckpt_format = "torch_dist"
    try:
        return call()
    finally:
        flags.ckpt_format = "torch"


def _optimizer_is_per_rank(flags: Namespace) -> bool:
    return flags.use_distributed_optimizer and not flags.dist_ckpt_optim_fully_reshardable


def _latest(root: str | None, iteration: int | None = None) -> Path | None:
    tracker = Path(str(root), "latest_checkpointed_iteration.txt")
    if root is None or not tracker.is_file():
        return None
    latest, second = tracker.read_text().strip(), tracker.with_name("latest_train_state.pt")
    if versions.PREFERS_SECOND_TRACKER.hold() and second.is_file():
        state = torch.load(second, "cpu", weights_only=True)
        latest = "release" if state.get("release") else str(int(state["step"]))
    latest = str(iteration or latest)
    return tracker.parent / (f"iter_{int(latest):07d}" if latest.isdecimal() else latest)


@patch(
    "megatron.training.training:train",
    reason="Refuses a --save folder that has another model's config and tokenizer.",
)
def train(call: Call) -> object:
    from mindspeed_tp.checkpoint import pattern_folder

    flags = _flags()
    if flags.save:
        pattern_folder.require_one_model(_loaded_folder(flags), Path(flags.save))
    return call()


def _pass_on_pattern(flags: Namespace) -> None:
    from mindspeed_tp.checkpoint import pattern_folder

    if loaded := _loaded_folder(flags):
        pattern_folder.pass_on(loaded, Path(flags.save))


def _loaded_folder(flags: Namespace) -> Path | None:
    for root in (flags.load, flags.pretrained_checkpoint):
        if _latest(root):
            return Path(root)
    return None


def _flags() -> Namespace:
    return importlib.import_module("megatron.training").get_args()
