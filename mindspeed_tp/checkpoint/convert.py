"""Conversions between folders, in one process with no accelerator."""

from __future__ import annotations

from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from mindspeed_tp import environment
from mindspeed_tp.checkpoint import torch_dist, training_flags
from mindspeed_tp.checkpoint.folders import new_folder
from mindspeed_tp.checkpoint.pattern_folder import PATTERN_FOLDER
from mindspeed_tp.hf import hf_files
from mindspeed_tp.hf.architecture import WORDS
from mindspeed_tp.hf.mapping import Entry
from mindspeed_tp.hf.model import Pattern, Source

FLAGS_FILE = "megatron_flags.txt"


def import_hf(source: str | Path, out: str | Path, *, overwrite: bool = False) -> list[str]:
    """Writes a folder for Megatron's `--load`, at any TP size. Returns the model's flags."""
    model = Source(source)
    architecture = model.mapping.architecture
    with (
        new_folder(out, overwrite, model.inputs) as folder,
        tqdm(desc="Importing", total=len(model.entries), unit="tensor") as progress,
    ):

        def read(entry: Entry) -> Tensor:
            progress.update()
            return model.read(entry)

        torch_dist.write_release(folder, model.dtypes(), read, architecture.layers)
        model.write_pattern(folder / PATTERN_FOLDER)
        (folder / FLAGS_FILE).write_text(" ".join(architecture.flags()) + "\n")
    return architecture.flags()


def export_hf(
    checkpoint: str | Path,
    out: str | Path,
    *,
    like: str | Path | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
) -> None:
    """Writes a folder for `from_pretrained`. `like` gives the config and tokenizer."""
    limit, iteration = (
        hf_files.parse_size(max_shard_size),
        torch_dist.iteration_folder(Path(checkpoint)),
    )
    if like is None:
        like = iteration.resolve().parent / PATTERN_FOLDER
        if not like.is_dir():
            raise ValueError(
                f"{checkpoint} did not begin with import-hf, so it has no config or tokenizer. "
                "Name a Hugging Face model of the same shape, or a folder with them, by --like."
            )
    pattern, reader = Pattern(like), torch_dist.Reader(iteration)
    args = reader.training_arguments()
    if args is not None:
        training_flags.check(args, pattern.mapping.architecture, str(iteration))
    multiple = getattr(args, "make_vocab_size_divisible_by", 128)
    pattern.mapping.check_fits(reader.shapes, str(iteration), multiple)
    inputs = [Path(checkpoint, torch_dist.TRACKER), *reader.inputs, *pattern.inputs]
    with new_folder(out, overwrite, inputs) as folder:
        pattern.write(reader.read, reader.dtype(WORDS), folder, limit)
    if others := reader.other_tensors:
        environment.logger.warning(
            f"{out} has the language model alone. It lacks {len(others)} of the checkpoint's "
            f"tensors, which are no part of GPTModel: {', '.join(others[:4])}"
            f"{', ...' if others[4:] else '.'}"
        )
