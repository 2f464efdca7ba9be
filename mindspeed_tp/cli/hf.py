"""`mindspeed-tp import-hf` and `export-hf`."""

from __future__ import annotations

import argparse
import sys


def register(commands: argparse._SubParsersAction) -> None:
    importer = commands.add_parser(
        "import-hf",
        help="turn a Hugging Face model into a checkpoint for any TP size",
        description="Writes a folder that Megatron's --load takes, and prints the model's flags.",
    )
    importer.add_argument(
        "source", metavar="NAME_OR_DIR", help="a Hugging Face name, folder or config file"
    )
    importer.set_defaults(handler=run_import)

    exporter = commands.add_parser(
        "export-hf",
        help="turn a checkpoint into a Hugging Face model",
        description="Writes safetensors, index, config and tokenizer for from_pretrained.",
    )
    exporter.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="what --save wrote, or one iteration inside it"
    )
    exporter.add_argument(
        "--max-shard-size", default="5GB", metavar="SIZE", help="the largest file (%(default)s)"
    )
    exporter.add_argument(
        "--like",
        metavar="NAME_OR_DIR",
        help="the model to copy the config and tokenizer from (default: the one that was imported)",
    )
    exporter.set_defaults(handler=run_export)

    for parser in (importer, exporter):
        parser.add_argument("out", metavar="OUT", help="the folder to write")
        parser.add_argument("--overwrite", action="store_true", help="replace what OUT holds")


def run_import(flags: argparse.Namespace) -> int:
    from mindspeed_tp.checkpoint import import_hf

    model_flags = import_hf(flags.source, flags.out, overwrite=flags.overwrite)
    print(f"Wrote {flags.out}. Train it with --load {flags.out} and these flags:", file=sys.stderr)
    print(" ".join(model_flags))
    return 0


def run_export(flags: argparse.Namespace) -> int:
    from mindspeed_tp.checkpoint import export_hf

    options = {name: getattr(flags, name) for name in ("like", "max_shard_size", "overwrite")}
    export_hf(flags.checkpoint, flags.out, **options)
    print(f"Wrote {flags.out}.", file=sys.stderr)
    return 0
