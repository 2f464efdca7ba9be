"""Converts between Hugging Face folders and checkpoints, in one process with no accelerator."""

from __future__ import annotations

import math
from pathlib import Path

from torch import Tensor

from mindspeed_tp import environment
from mindspeed_tp.checkpoint import release, torch_dist, training_flags
from mindspeed_tp.checkpoint.folders import new_folder
from mindspeed_tp.checkpoint.template_folder import TEMPLATE_FOLDER
from mindspeed_tp.hf import hf_files
from mindspeed_tp.hf.entry import Entry, as_stored
from mindspeed_tp.hf.model import Source, Template, progress_in_bytes

FLAGS_FILE = "megatron_flags.txt"


def import_hf(source: str | Path, out: str | Path, *, overwrite: bool = False) -> list[str]:
    """Writes a folder for Megatron's `--load`, at any TP size. Returns the model's flags."""
    model = Source(source)
    flags, dtypes = model.mapping.architecture.flags(), model.dtypes()
    parts = as_stored(model.entries)
    total = sum(math.prod(part.shape) * dtypes[part.key].itemsize for part in parts)
    with (
        new_folder(out, overwrite, model.inputs) as folder,
        progress_in_bytes("Importing", total) as progress,
    ):

        def read(entry: Entry) -> Tensor:
            tensor = model.read(entry).to(dtypes[entry.key])
            progress.update(tensor.nbytes)
            return tensor

        release.write(folder, model.entries, dtypes, read)
        model.write_template(folder / TEMPLATE_FOLDER)
        (folder / FLAGS_FILE).write_text(" ".join(flags) + "\n")
    model.warn_of_left_out_parts()
    return flags


def export_hf(
    checkpoint: str | Path,
    out: str | Path,
    *,
    like: str | Path | None = None,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
) -> None:
    """Writes a folder for `from_pretrained`. `like` gives the config and tokenizer."""
    limit = hf_files.parse_size(max_shard_size)
    iteration = torch_dist.iteration_folder(Path(checkpoint))
    if like is None:
        like = iteration.resolve().parent / TEMPLATE_FOLDER
        if not like.is_dir():
            raise ValueError(
                f"{checkpoint} did not begin with import-hf, so it has no config or tokenizer. "
                "Pass --like with a Hugging Face model of the same shape, or a folder with them."
            )
    reader = torch_dist.Reader(iteration)
    template, args = Template(like, reader.shapes), reader.training_arguments()
    if args is not None:
        training_flags.check(args, template.mapping.architecture, str(iteration))
    multiple = getattr(args, "make_vocab_size_divisible_by", 128)
    template.mapping.check_fits(reader.shapes, str(iteration), multiple)
    inputs = [Path(checkpoint, torch_dist.TRACKER), *reader.inputs, *template.inputs]
    with new_folder(out, overwrite, inputs) as folder:
        template.write(reader.read, reader.dtypes, folder, limit)
    if others := reader.other_tensors:
        environment.logger.warning(
            f"{out} has the language model alone. It lacks {len(others)} of the checkpoint's "
            f"tensors, which are not part of GPTModel: {', '.join(others[:4])}"
            f"{', ...' if others[4:] else '.'}"
        )
