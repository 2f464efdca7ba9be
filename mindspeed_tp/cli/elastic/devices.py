"""Describes and checks a node's devices, and hides the failed ones from the ranks."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import NamedTuple

from mindspeed_tp import environment
from mindspeed_tp.backends.abilities import BACKENDS, Backend
from mindspeed_tp.errors import DeviceError

#: A device whose check takes longer than this many seconds has failed.
CHECK_SECONDS = 120
_MULTIPLY = """
import sys, torch
if sys.argv[1] == "npu":
    import torch_npu
ones = torch.ones(1024, 1024, device=sys.argv[1])
sys.exit(not (ones @ ones == 1024).all())
"""
_DESCRIBE = """
from mindspeed_tp.backends.detection import detect, torch
backend = detect(warn=False)
module = getattr(torch, backend.device)
print(backend.device, 0 if backend.is_host else module.get_device_properties(0).total_memory)
"""


class Machine(NamedTuple):
    backend: Backend
    #: The bytes of one device, or 0 on the CPU.
    memory: int
    has_te: bool

    @classmethod
    def here(cls) -> Machine:
        """Asks in another process, since a device that the agent had opened could not be reset."""
        device, memory = "cpu", "0"
        if environment.choice(environment.DEVICE, BACKENDS) != "cpu":
            variables = os.environ | {"MINDSPEED_TP_AUTOLOAD": "0"}
            command = sys.executable, "-c", _DESCRIBE
            answer = subprocess.run(command, env=variables, capture_output=True, text=True)
            if answer.returncode:
                raise DeviceError(f"--elastic cannot ask the devices:\n{answer.stderr}")
            device, memory = answer.stdout.split()[-2:]
        backend = BACKENDS[device]
        has_te = backend.runs_transformer_engine and find_spec("transformer_engine") is not None
        return cls(backend, int(memory), has_te)


class Devices:
    """The devices that a node's ranks had at the launch, by their names in `variables`."""

    def __init__(
        self, backend: Backend, count: int, check: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        self._backend, self._check, self._variables = backend, check, dict(variables)
        listed = variables.get(backend.visible_devices, "").replace(",", " ").split()
        if listed and len(listed) < count and not backend.is_host:
            raise ValueError(
                f"torchrun is to start {count} ranks, but {backend.visible_devices} lists "
                f"{len(listed)} devices. --elastic needs a device for each rank."
            )
        self.names = listed[:count] if len(listed) >= count else list(map(str, range(count)))

    def passing(self, names: Sequence[str]) -> list[str]:
        """Checks these devices, all at once."""
        with ThreadPoolExecutor(max(len(names), 1)) as threads:
            results = list(threads.map(self._passes, names))
        return [name for name, passes in zip(names, results, strict=True) if passes]

    def showing(self, names: Sequence[str]) -> dict[str, str]:
        """Returns the variable under which local rank `n` gets the device `names[n]`."""
        return {self._backend.visible_devices: ",".join(names)}

    def _passes(self, name: str) -> bool:
        variables = self._variables | {"MINDSPEED_TP_AUTOLOAD": "0"}
        if self._check:
            command = [*self._check, name]
        elif self._backend.is_host:
            return True
        else:
            command = [sys.executable, "-c", _MULTIPLY, self._backend.device]
            variables |= self.showing([name])
        check = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, start_new_session=True
        )
        try:
            return check.wait(CHECK_SECONDS) == 0
        except subprocess.TimeoutExpired:
            # It is not waited for, since a call into a dead device's driver may never return.
            os.killpg(check.pid, signal.SIGKILL)
            return False
