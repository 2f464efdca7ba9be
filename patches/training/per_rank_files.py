"""Refuses per-rank files that do not fit the job.

Such a file holds one rank's tensors, and does not say which part of the model they are. Megatron
compares only the TP and PP sizes, and loads the weights leniently, so it misses other mismatches.
"""

from __future__ import annotations

import importlib
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch.nn import Module

from mindspeed_tp.errors import UnsupportedError
from mindspeed_tp.layout.record import CONVERT_WEIGHTS, RESHARD_OPTIMIZER
from mindspeed_tp_patches.formats import resharding
from mindspeed_tp_patches.policy import all_ranks
from mindspeed_tp_patches.training.saved_run import SavedRun

_SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
)
_EXPERT_SIZES = ("expert_model_parallel_size", "expert_tensor_parallel_size")
_STAGES = (
    "pipeline_model_parallel_layout",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


def require_same_files(saved: SavedRun, flags: Namespace, chunks: list[Module]) -> None:
    """Raises unless the files of `--ckpt-format torch` match the ranks one to one.

    This goes by the files and not by the saved flags, which converters fill in loosely.
    """
    checkpointing = importlib.import_module("megatron.training.checkpointing")
    own = Path(checkpointing.get_checkpoint_name("", 0)).parent.name
    visible = [file.parent.name for file in saved.rank_files]
    stored_chunks = sum(bool(re.fullmatch(r"model\d*", key)) for key in saved.state)

    def compare(ranks: list[tuple[str, list[str], int]]) -> str | None:
        wanted, stored = {each[0] for each in ranks}, {name for each in ranks for name in each[1]}
        if stored and wanted != stored:
            return f"It has the folders {_some(stored)}, but the ranks read {_some(wanted)}"
        if other := {each[2] for each in ranks} - {0, len(chunks)}:
            return f"It has {other.pop()} virtual stages on each rank, not {len(chunks)}"
        return None

    if problem := all_ranks.combine("files", (own, visible, stored_chunks), compare):
        raise _mismatch(saved, flags, problem)


@contextmanager
def checking_weights(
    saved: SavedRun, flags: Namespace, chunks: list[Module], may_lack: bool
) -> Iterator[None]:
    """Within the block, loading a chunk raises on all ranks if any rank's weights do not fit.

    `may_lack` says whether the files may lack some of the model's parameters, as in fine-tuning.
    """
    with ExitStack() as stack:
        for model in chunks:
            while isinstance(getattr(model, "module", None), Module):
                model = model.get_submodule("module")
            check = _WeightsCheck(saved, flags, may_lack)
            stack.enter_context(model.register_load_state_dict_pre_hook(check.before))
            stack.enter_context(model.register_load_state_dict_post_hook(check.after))
        yield


class _WeightsCheck:
    """The hooks around one chunk's `load_state_dict`."""

    def __init__(self, saved: SavedRun, flags: Namespace, may_lack: bool) -> None:
        self.saved, self.flags, self.may_lack = saved, flags, may_lack
        self.errors: list[str] = []
        self.has_compared, self.problem = False, None

    def before(self, *arguments: Any) -> None:
        self.errors = arguments[-1]  # torch adds each wrong shape to this list.

    def after(self, model: Module, keys: Any) -> None:
        # Megatron swallows an error and loads again, on those ranks only. So they compare once.
        if not self.has_compared:
            self.problem = all_ranks.combine("weights", self._problem(model, keys), all_ranks.first)
            self.has_compared = True
        if self.problem:
            raise _mismatch(self.saved, self.flags, self.problem)

    def _problem(self, model: Module, keys: Any) -> str | None:
        parameters = dict(model.named_parameters())
        missing = {key for key in keys.missing_keys if key in parameters}
        unused = {key for key in keys.unexpected_keys if "_extra_state" not in key}
        if shapes := [each for each in self.errors if each.startswith("size mismatch")]:
            return f"There is a {shapes[0].rstrip('.')}"
        if self.flags.pipeline_model_parallel_size > 1:
            ours = _layers(model.state_dict())
            if _layers(unused) - ours or ours - _layers(parameters.keys() - missing):
                return "Its pipeline stages have other numbers of layers"
        # Only norms and experts are named differently by Megatron's specs.
        renamed = {key for key in unused if "layer_norm_" in key or ".experts." in key}
        if missing and (renamed or not self.may_lack):
            instead = f", and has {_some(unused)} instead" if unused else ""
            return f"It lacks {_some(missing)}{instead}"
        return None


def _layers(keys: Any) -> set[str]:
    return {found[0] for key in keys if (found := re.match(r"(.*\.)?layers\.\d+\.", key))}


def require_same_optimizer(saved: SavedRun, flags: Namespace, optimizer: object) -> None:
    """Raises if the optimizer's state is stored in a form that this job cannot reshard."""
    if optimizer is None or not saved.with_optimizer or saved.flags.get("no_save_optim"):
        return
    stored_as = (saved.state.get("content_metadata") or {}).get("distrib_optim_sharding_type")
    reshardable = (None, *DistributedOptimizer.checkpoint_fully_reshardable_formats)
    if not saved.rank_files and stored_as in reshardable:
        return
    names = ["optimizer", "use_distributed_optimizer"]
    if saved.rank_files or stored_as != resharding.FORMAT:
        names += [*_SIZES, *(_EXPERT_SIZES if flags.num_experts else ())]
    if saved.flags.get("transformer_impl") != "local":  # The local spec's order is migrated.
        names += ["transformer_impl", *(["moe_grouped_gemm"] if flags.num_experts else [])]
    if any(saved.folder.rglob("layer_wise_optimizer_*")):  # It has a file for each replica.
        names.append("data_parallel_size")
    if changes := _changes(saved, flags, names):
        raise UnsupportedError(
            f"The optimizer in {saved.folder} is in a per-rank format, and was saved with "
            f"{changes}. {CONVERT_WEIGHTS if saved.rank_files else RESHARD_OPTIMIZER}"
        )


def _changes(saved: SavedRun, flags: Namespace, names: list[str]) -> str:
    """Describes those of the flags `names` that differ between the checkpoint and the job."""
    return ", ".join(
        f"--{name.replace('_', '-')} {saved.flags[name]} (now {getattr(flags, name)})"
        for name in names
        if name in saved.flags and hasattr(flags, name)
        if saved.flags[name] != getattr(flags, name)
    )


def _mismatch(saved: SavedRun, flags: Namespace, problem: str) -> UnsupportedError:
    names = [*_SIZES, *_STAGES, "transformer_impl", "padded_vocab_size"]
    names += [*_EXPERT_SIZES, "moe_grouped_gemm"] if flags.num_experts else []
    given = [name for name in names if getattr(flags, name, 0) is not None]
    changes = _changes(saved, flags, given)
    return UnsupportedError(
        f"{saved.folder} is in a per-rank format that does not fit this job. {problem}. "
        f"{f'It was saved with {changes}. ' if changes else ''}{CONVERT_WEIGHTS}"
    )


def _some(names: set[str]) -> str:
    first = ", ".join(sorted(names)[:4])
    return f"{first} and {len(names) - 4} more" if len(names) > 4 else first
