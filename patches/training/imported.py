"""Lets --load take a Hugging Face folder, as in MindSpeed-LLM, by importing it before training."""

from __future__ import annotations

import fcntl
import hashlib
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mindspeed_tp import __version__, environment
from mindspeed_tp.extras import Extras
from mindspeed_tp.hf.options import OPTIONS, Role, flag_of
from mindspeed_tp.mindspeed_flags.line import Line
from mindspeed_tp.mindspeed_flags.translation import Translation

if TYPE_CHECKING:
    from mindspeed_tp.hf.model import Source

FLAG = "enable-hf2mg-convert"
_SIZES = ("num-layers", "hidden-size", "num-attention-heads")
# These decide which tensors the model has, and what their rows mean.
_SWITCHES = [
    name
    for name, option in OPTIONS.items()
    if isinstance(option.default, bool) and option.role is not Role.FREE
    if name not in ("add_qkv_bias", "rope_scaling")  # Each can be said in two ways.
]
_OUR_SWITCHES = [name.replace("_", "-") for name, off in vars(Extras()).items() if off is False]
# Flags that a run may change on purpose, as for a longer context, each with its default.
_SETTINGS = {
    **{
        flag_of(name): "" if option.default is None else str(option.default)
        for name, option in OPTIONS.items()
        if not isinstance(option.default, bool) and option.role is Role.MATHS
        if flag_of(name) not in (*_SIZES, "rope-scaling-factor", "position-embedding-type")
    },
    **{name.replace("_", "-"): "" for name, default in vars(Extras()).items() if default is None},
}


def holds_weights(folder: str) -> bool:
    """Returns whether `folder` has a Hugging Face model's config and weights."""
    weights = (*Path(folder).glob("*.safetensors"), *Path(folder).glob("pytorch_model*.bin"))
    return bool(folder and weights) and Path(folder, "config.json").is_file()


def source(line: Line, found: Translation) -> Source | None:
    """Returns the model to import, or None. Adds any problem to the refusals in `found`."""
    folder = Path(line.text("load"))
    has_config = "load" in line and (folder / "config.json").is_file()
    # As in MindSpeed-LLM, a folder of Hugging Face weights needs no flag.
    if FLAG not in found.taken and not holds_weights(line.text("load")):
        return None
    if not has_config:
        found.refuse("Give --load a Hugging Face folder, with its config.json", f"--{FLAG}")
        return None
    from mindspeed_tp.hf.model import Source

    try:
        model = Source(folder)
    except (ImportError, OSError, ValueError) as error:
        found.refuse(str(error).rstrip("."), f"--{FLAG}")
        return None
    architecture = model.mapping.architecture
    expected = Line(architecture.flags())
    switches = [flag_of(name) for name in _SWITCHES if architecture.is_affected_by(name)]
    if differences := _differences(line, expected, switches + _OUR_SWITCHES):
        hint = f"The model in {folder} needs {', '.join(differences)}"
        found.refuse(hint, f"--{FLAG}")
    elif others := _other_settings(line, expected):
        environment.warn_once_per_job(
            f"mindspeed-tp WARNING: the model in {folder} was trained with {', '.join(others)}."
        )
    return model


def _differences(given: Line, expected: Line, switches: list[str]) -> list[str]:
    """Returns the flags that the model needs and the job lacks. Loading checks the other sizes."""

    def has_qkv_bias(line: Line) -> bool:
        return "add-qkv-bias" in line or "disable-bias-linear" not in line

    unlike = [name for name in switches if (name in given) != (name in expected)]
    unlike += ["add-qkv-bias"] if has_qkv_bias(given) != has_qkv_bias(expected) else []
    found = [f"--{name}" if name in expected else f"no --{name}" for name in unlike]
    for name in (*_SIZES, "normalization"):
        if given.text(name, "LayerNorm") != expected.text(name):
            found.append(f"--{name} {expected.text(name)}")
    positions = given.text("position-embedding-type", "learned_absolute")
    if "use-rotary-position-embeddings" in given:
        positions = "rope"
    if positions != expected.text("position-embedding-type"):
        found.append(f"--position-embedding-type {expected.text('position-embedding-type')}")
    return found


def _other_settings(given: Line, expected: Line) -> list[str]:
    def text(line: Line, name: str) -> str:
        if name == "llama3-rope" and "use-rope-scaling" in line:
            return line.text(name, f"{line.text('rope-scaling-factor', '8')} 1 4 8192")
        return line.text(name, _SETTINGS[name])

    def numbers(line: Line, name: str) -> list[float] | str:
        with suppress(ValueError):
            return [float(word) for word in text(line, name).replace(",", " ").split()]
        return text(line, name)

    return [
        f"--{name} {text(expected, name)}" if text(expected, name) else f"no --{name}"
        for name in _SETTINGS
        if numbers(given, name) != numbers(expected, name)
    ]


def load_from(model: Source, args: Namespace, chosen_folder: str) -> None:
    """Points --load at the import. A later start finds it again, unless the source has changed."""
    from mindspeed_tp.checkpoint import convert

    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in model.inputs]
    digest = hashlib.sha256(repr((__version__, sorted(files))).encode()).hexdigest()[:12]
    parent = Path(chosen_folder or args.save or model.folder.absolute().parent)
    target = parent / f"imported-{digest}"
    parent.mkdir(parents=True, exist_ok=True)
    # A file lock, since a barrier would time out on a large model. Each node may have its own disk.
    with (parent / f".{target.name}.lock").open("a") as lock, suppress(FileExistsError):
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            convert.import_hf(model.folder, target)
    environment.warn_once_per_job(f"mindspeed-tp starts from {args.load}, imported as {target}.")
    if args.save and Path(args.save, "latest_checkpointed_iteration.txt").exists():
        environment.warn_once_per_job(
            f"mindspeed-tp WARNING: {args.save} holds a run that this one will overwrite. To "
            f"resume it, give it to --load, and leave out --{FLAG}, --finetune, --no-load-optim "
            "and --no-load-rng."
        )
    args.load, args.auto_detect_ckpt_format = str(target), True
