"""Puts our agent in the place of torchrun's. `autoload.py` calls this in torchrun's process."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.distributed.elastic.agent.server.api import WorkerSpec

from mindspeed_tp import environment
from mindspeed_tp.backends import detection
from mindspeed_tp.cli.elastic.agent import Agent
from mindspeed_tp.cli.elastic.command_line import CommandLine
from mindspeed_tp.cli.elastic.devices import Devices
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
    backend = detection.current_backend()
    devices = Devices(backend, config.nproc_per_node, settings.check_device, os.environ)
    # Importing TE would open a device in this process, which must outlive that device.
    has_te = backend.runs_transformer_engine and find_spec("transformer_engine") is not None
    rounds = Rounds(line, settings, backend.device, has_te)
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
