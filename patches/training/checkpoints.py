"""Adds the layout record to what `--save` writes, and checks on `--load` that the files fit.

The tensors go through Megatron's own code, at the offsets that `shards/checkpoints.py` sets.
"""

from __future__ import annotations

import importlib
import re
from argparse import Namespace
from pathlib import Path

from torch.nn import Module

from mindspeed_tp import environment
from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layers import parameters
from mindspeed_tp.layout import record
from mindspeed_tp_patches.engine import Call, patch, temporary, versions
from mindspeed_tp_patches.formats import resharding
from mindspeed_tp_patches.policy import all_ranks, modules
from mindspeed_tp_patches.training import model_flags, per_rank_files
from mindspeed_tp_patches.training.saved_run import SavedRun, latest
from mindspeed_tp_patches.upstream_fixes import permalink

CHECKPOINTING = "megatron.training.checkpointing"


@patch(
    f"{CHECKPOINTING}:save_checkpoint",
    reason="Records the layout, and copies an imported model's config and tokenizer.",
)
def save(
    call: Call, iteration: int, model: list[Module], non_persistent_ckpt: bool = False
) -> object:
    flags, first = _flags(), environment.is_first_rank()
    # From 0.21 on, a conversion passes its folder and format, and leaves the flags as they are.
    root = Path(call.argument("save", None) or flags.save or "")
    is_per_rank = (call.argument("ckpt_format", None) or flags.ckpt_format) == "torch"
    folder = root / f"iter_{iteration:07d}"
    # `--ckpt-format torch` cannot resume without the record, so that is written first. The
    # distributed formats need an empty folder, and get it last.
    early = is_per_rank and not non_persistent_ckpt
    if first and early:
        _write_record(folder, model, flags, is_per_rank)
    if first and not non_persistent_ckpt:
        # Before the save, which would make --load find this folder instead of the import.
        _copy_hf_files(flags, root)
    result = call()
    if first and folder.is_dir() and not early:
        _write_record(folder, model, flags, is_per_rank)
    return result


@patch(
    f"{CHECKPOINTING}:_maybe_setup_gpt_to_hybrid_load",
    releases=versions.TAKES_AN_IMPORT_FOR_A_GPT,
    part="Mamba",
    reason="It takes a checkpoint with no flags, such as an imported hybrid, to be a GPT's.",
    upstream=permalink("training/checkpointing.py", 2013, "0.19.2"),
)
def keep_a_hybrids_keys(call: Call, ckpt_args: object) -> tuple:
    return call() if vars(ckpt_args) else (None, False)


def _write_record(folder: Path, chunks: list[Module], flags: Namespace, is_per_rank: bool) -> None:
    if decision := modules.decision_in(*chunks):
        per_rank = {"weights": is_per_rank, "optimizer": _optimizer_is_per_rank(flags)}
        record.write(folder, decision.layout, _uneven_shards(chunks), **per_rank)


def _uneven_shards(chunks: list[Module]) -> record.Shards:
    """Returns all ranks' row ranges for each unevenly split parameter on this pipeline stage."""
    return {
        re.sub(r"^(module\.)+|\.\d+|(?<=weight)\d+$|(?<=bias)\d+$", "", f"{path}.{name}"): [
            [[rows.start, rows.stop] for rows in ranges] for ranges in spec.ranges
        ]
        for chunk in chunks
        for path, layer in chunk.named_modules()
        for name, spec in parameters.specs_of(layer).items()
        if not spec.split.even
    }


def _require_same_layout(saved: SavedRun, chunks: list[Module], ranks: int) -> None:
    decision = modules.decision_in(*chunks)
    if decision is None:
        return record.require_same(saved.folder, None, {}, ranks)
    problem = None
    try:
        shards = _uneven_shards(chunks)
        record.require_same(saved.folder, decision.layout, shards, ranks)
    except UnsupportedError as error:
        problem = str(error)
    # Pipeline stages have different parameters, so only some of them may see the mismatch.
    if problem := all_ranks.combine("layout", problem, all_ranks.first):
        raise UnsupportedError(problem)
    return None


@patch(f"{CHECKPOINTING}:load_checkpoint", reason="Refuses per-rank files that do not fit the job.")
def load(call: Call, ddp_model: list[Module], optimizer: object, strict: bool) -> object:
    flags = _flags()
    saved = SavedRun.find(flags, **_overridden_flags(call, flags))
    if saved is None:
        return call()
    is_per_rank = not saved.is_distributed and not (saved.folder / ".metadata").is_file()
    if is_per_rank:
        per_rank_files.require_same_files(saved, flags, ddp_model)
    per_rank_files.require_same_optimizer(saved, flags, optimizer)
    _require_same_layout(saved, ddp_model, flags.tensor_model_parallel_size)
    if is_per_rank:
        has_adapters = call.argument("adapter_key_filter", None) is not None
        may_lack = has_adapters or not (strict and saved.is_resumed)
        with per_rank_files.checking_weights(saved, flags, ddp_model, may_lack):
            return call()
    with resharding.allowed_in(CHECKPOINTING):
        if flags.auto_detect_ckpt_format and flags.ckpt_format == "torch" and saved.is_distributed:
            return _load_distributed(call, flags)
        return call()


def _overridden_flags(call: Call, flags: Namespace) -> dict[str, object]:
    """Returns the flags that this call overrides, as when it loads a teacher's weights."""
    overrides = {"load": getattr(flags, call.argument("load_arg", "load"))}
    folders = "load_dir", "ckpt_step", "pretrained_checkpoint", "non_persistent_ckpt_type"
    for name in (*folders, "finetune", "load_optim"):
        if (value := call.argument(name, None)) is not call.target.defaults.get(name):
            overrides[name.removesuffix("_dir")] = value
    if not (overrides.get("load_optim", True) and call.argument("restore_training_state", True)):
        overrides["no_load_optim"] = True
    return overrides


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
    """Loads as torch_dist. Megatron detects that format, but then asks for the one it saves in."""
    if "ckpt_format" in call.target.names:
        return call(ckpt_format="torch_dist")
    with temporary.attributes(flags, ckpt_format="torch_dist"):
        return call()


def _optimizer_is_per_rank(flags: Namespace) -> bool:
    return flags.use_distributed_optimizer and not flags.dist_ckpt_optim_fully_reshardable


@patch(
    "megatron.training.training:train",
    reason="Refuses a --save folder that has another model's config and tokenizer.",
)
def train(call: Call) -> object:
    from mindspeed_tp.checkpoint import template_folder

    flags = _flags()
    if flags.save:
        template_folder.require_one_model(_loaded_folder(flags), Path(flags.save))
    return call()


def _copy_hf_files(flags: Namespace, root: Path) -> None:
    from mindspeed_tp.checkpoint import template_folder

    if loaded := _loaded_folder(flags):
        template_folder.pass_on(loaded, root)


def _loaded_folder(flags: Namespace) -> Path | None:
    for root in (flags.load, flags.pretrained_checkpoint):
        if latest(root):
            return Path(root)
    return None


def _flags() -> Namespace:
    return importlib.import_module("megatron.training").get_args()
