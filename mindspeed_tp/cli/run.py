"""`mindspeed-tp run`: runs a command so that every Python process under it gets the adaptor."""

from __future__ import annotations

import argparse
import os
import signal
import site
import sys
from pathlib import Path

from mindspeed_tp.cli.elastic import settings

HOOK = "mindspeed_tp_autoload.pth"


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "run", help="run a launch command with the adaptor, editing no file", description=__doc__
    )
    settings.add_flags(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    parser.set_defaults(handler=run)


def run(flags: argparse.Namespace) -> int:
    command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if not command:
        raise ValueError("Give a command, as in: mindspeed-tp run torchrun pretrain_gpt.py ...")
    variables, elastic = {"MINDSPEED_TP_AUTOLOAD": "1"}, settings.Settings.of_flags(flags)
    if flags.elastic:
        variables |= elastic.as_environment()
    elif elastic != settings.NONE_GIVEN:
        raise ValueError("The options before the command go with --elastic. Add that.")
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if not any(Path(folder, HOOK).is_file() for folder in folders):
        raise ValueError(
            f"{HOOK} is not in this Python's site-packages. Install mindspeed-tp with pip, without "
            "--target; or add `import mindspeed_tp.megatron_adaptor` to the script."
        )
    # Put this environment on PATH, so that its torchrun is found even if it is not activated.
    own, folders = str(Path(sys.executable).parent), os.get_exec_path()
    path = os.pathsep.join(folders if own in folders else [own, *folders])
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        # The command takes this process's place, so signals and the exit code are its own.
        os.execvpe(command[0], command, os.environ | variables | {"PATH": path})
    except OSError as error:
        print(f"mindspeed-tp: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
