"""Finds the checkpoint that `megatron.training` will load, and reads the flags saved in it."""

from __future__ import annotations

import zipfile
from argparse import Namespace
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing

from mindspeed_tp_patches.engine import versions


@dataclass(frozen=True)
class SavedRun:
    """One iteration of a checkpoint. Reading it needs no process group."""

    folder: Path
    #: Whether the job continues this run. Otherwise it only starts from its weights.
    is_resumed: bool
    with_optimizer: bool

    @classmethod
    def find(cls, flags: Namespace, **overrides: Any) -> SavedRun | None:
        """Chooses as Megatron's `load_checkpoint` does. `overrides` replace some of the flags."""
        given = vars(flags) | overrides
        root, is_new_run = (
            given.get("load"),
            given.get("finetune") or given.get("freeze_all_layers"),
        )
        if given.get("pretrained_checkpoint") and not latest(root):
            root, is_new_run = given["pretrained_checkpoint"], True
        folders = [latest(root, given.get("ckpt_step"))]
        if root and given.get("non_persistent_ckpt_type") == "global":
            beside = given.get("non_persistent_global_ckpt_dir") or f"{root}/non_persistent"
            folders.insert(0, latest(beside))
        found = [each for each in folders if each]
        if not found:
            return None
        folder = max(found, key=lambda each: (each.name != "release", each.name))
        is_resumed = not is_new_run and folder.name != "release"
        return cls(folder, is_resumed, is_resumed and not given.get("no_load_optim"))

    @cached_property
    def rank_files(self) -> list[Path]:
        """The files of `--ckpt-format torch` that this node can see."""
        return sorted(self.folder.glob("mp_rank_*/model_optim_rng.pt"))

    @property
    def is_distributed(self) -> bool:
        return (self.folder / "metadata.json").is_file()

    @cached_property
    def state(self) -> dict[str, Any]:
        """The saved state dict. Its tensors are left out, or only memory-mapped."""
        if self.is_distributed:
            return dist_checkpointing.load_common_state_dict(str(self.folder))
        if not self.rank_files:
            return {}
        return torch.load(self.rank_files[0], "cpu", mmap=zipfile.is_zipfile(self.rank_files[0]))

    @property
    def flags(self) -> dict[str, Any]:
        """The flags that it was saved with. An import has none."""
        return getattr(self.state.get("args"), "__dict__", {})

    def has_tokenizer_of(self, flags: Namespace) -> bool:
        names = "tokenizer_type", "tokenizer_model", "vocab_file", "vocab_size", "vocab_extra_ids"
        same = (self.flags.get(name) == getattr(flags, name, None) for name in names)
        return bool(self.flags) and all(same)

    def padded_vocabulary(self) -> int | None:
        """Returns the number of rows in the saved embedding, or None if that is unknown."""
        if size := self.flags.get("padded_vocab_size"):
            return size
        if not (self.folder / ".metadata").is_file():
            return None
        from mindspeed_tp.checkpoint.torch_dist import read_metadata

        stored: dict[str, Any] = read_metadata(self.folder).state_dict_metadata
        sizes = {stored[key].size[0] for key in stored if key.endswith(".word_embeddings.weight")}
        return sizes.pop() if len(sizes) == 1 else None


def latest(root: str | None, iteration: int | None = None) -> Path | None:
    """Returns the folder of `iteration`, or else of the one that the tracker in `root` names."""
    tracker = Path(str(root), "latest_checkpointed_iteration.txt")
    if root is None or not tracker.is_file():
        return None
    name, second = tracker.read_text().strip(), tracker.with_name("latest_train_state.pt")
    if versions.PREFERS_SECOND_TRACKER.hold() and second.is_file():
        state = torch.load(second, "cpu", weights_only=True)
        name = "release" if state.get("release") else str(int(state["step"]))
    name = str(iteration or name)
    return tracker.parent / (f"iter_{int(name):07d}" if name.isdecimal() else name)
