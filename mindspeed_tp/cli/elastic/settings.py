"""The options of `run --elastic`, which reach torchrun's process in an environment variable."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import sys
from typing import NamedTuple

from mindspeed_tp import environment
from mindspeed_tp.cli.plan.layouts.job import size_in_bytes
from mindspeed_tp.cli.text import count

USUAL_RESTARTS = 3


class Settings(NamedTuple):
    #: The words of the user's check, or none for the built-in one.
    check_device: list[str]
    max_restarts: int | None
    memory: int | None
    allow_idle_devices: bool

    @classmethod
    def of_flags(cls, flags: argparse.Namespace) -> Settings:
        check = shlex.split(flags.check_device or "")
        if flags.check_device is not None and not (check and shutil.which(check[0])):
            raise ValueError(f"--check-device {flags.check_device!r} names no program that runs.")
        if check:  # The command may change its folder before it starts torchrun.
            check[0] = os.path.abspath(str(shutil.which(check[0])))
        return cls(check, flags.max_restarts, flags.memory, flags.allow_idle_devices)

    @classmethod
    def of_environment(cls) -> Settings:
        return cls(**json.loads(os.environ[environment.ELASTIC]))

    def as_environment(self) -> dict[str, str]:
        return {environment.ELASTIC: json.dumps(self._asdict())}


NONE_GIVEN = Settings([], None, None, False)


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("To outlive the loss of a device")
    group.add_argument(
        "--elastic",
        action="store_true",
        help="after a failure, resume a megatron.training job on the devices that still work",
    )
    group.add_argument(
        "--check-device",
        metavar="CMD",
        help="your own check, which gets a device's index and exits with 0 if that works",
    )
    group.add_argument(
        "--max-restarts",
        type=count,
        metavar="N",
        help=f"after failures in which no device was lost (torchrun's, or {USUAL_RESTARTS})",
    )
    group.add_argument(
        "--memory", type=size_in_bytes, metavar="SIZE", help="to use on a device (90%% of it)"
    )
    group.add_argument(
        "--allow-idle-devices",
        action="store_true",
        help="start even if an option of the job would leave working devices unused",
    )


def say(message: str) -> None:
    print(f"mindspeed-tp: {message}", file=sys.stderr, flush=True)
