"""The `mindspeed-tp` command. A subcommand imports torch only once it runs, and only if it must."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from mindspeed_tp import __version__
from mindspeed_tp.errors import DeviceError, PatchError


def main(argv: Sequence[str] | None = None) -> int:
    # Imported here, so that doctor's checks of the kernels import where there is only torch.
    from mindspeed_tp.cli import hf, run
    from mindspeed_tp.cli.demo import command as demo
    from mindspeed_tp.cli.doctor import command as doctor
    from mindspeed_tp.cli.plan import command as plan
    from mindspeed_tp.cli.plan import pasted

    parser = argparse.ArgumentParser(
        prog="mindspeed-tp",
        description="Tensor parallelism for Megatron models whose sizes do not divide the group.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (demo, plan, run, doctor, hf):
        command.register(commands)
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["plan"]:
            words = pasted.tidy(words, commands.choices["plan"])
        arguments, unknown = parser.parse_known_args(words)
        if unknown and not hasattr(arguments, "other_flags"):
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        arguments.other_flags = unknown
        return arguments.handler(arguments)
    except (ValueError, OSError, DeviceError, PatchError) as error:
        print(f"mindspeed-tp: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
