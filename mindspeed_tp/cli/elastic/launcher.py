"""Puts our agent in the place of torchrun's. `autoload.py` calls this in torchrun's process."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.distributed.elastic.agent.server.api import WorkerSpec

from mindspeed_tp import environment
from mindspeed_tp.cli.elastic.agent import Agent
from mindspeed_tp.cli.elastic.command_line import CommandLine
from mindspeed_tp.cli.elastic.devices import Devices, Machine
from mindspeed_tp.cli.elastic.rendezvous import Rendezvous, elastic_config
from mindspeed_tp.cli.elastic.rounds import GivingUp, Rounds
from mindspeed_tp.cli.elastic.settings import USUAL_RESTARTS, Settings, say
from mindspeed_tp.errors import DeviceError


def launch(
    api: ModuleType, launch_agent: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    """Runs in place of `launch_agent` in torch's module `api`."""
    try:
        with tempfile.NamedTemporaryFile(prefix="mindspeed-tp-") as file:
            return _launch(api, partial(launch_agent, **options), Path(file.name), *arguments)
    except (ValueError, DeviceError, GivingUp) as error:
        say(str(error))
        sys.exit(1 if isinstance(error, GivingUp) else 2)


def _launch(
    api: Any,
    launch_agent: Callable[..., Any],
    facts_file: Path,
    config: Any,
    entrypoint: object,
    words: list[str],
) -> Any:
    line, settings = CommandLine(words), Settings.of_environment()
    line.require_resumable_saves()
    if settings.max_restarts is None:
        settings = settings._replace(max_restarts=config.max_restarts or USUAL_RESTARTS)
    machine = Machine.here()
    devices = Devices(machine.backend, config.nproc_per_node, settings.check_device, os.environ)
    rounds = Rounds(line, settings, machine)
    folder, nodes = Path(line.flags.save), config.min_nodes
    config = elastic_config(config, folder)

    def new_agent(spec: WorkerSpec, **options: Any) -> Agent:
        rendezvous = Rendezvous(spec.rdzv_handler, config, folder)
        return Agent(spec, rendezvous, rounds, devices, nodes, facts_file, **options)

    api.LocalElasticAgent = new_agent
    os.environ[environment.FACTS_FILE] = str(facts_file)
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    os.environ.pop("TORCH_ELASTIC_WORKER_IDENTICAL", None)  # Nodes come to differ in their ranks.
    return launch_agent(config, entrypoint, words)
