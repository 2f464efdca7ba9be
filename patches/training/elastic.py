"""A rank's part in `mindspeed-tp run --elastic`."""

from __future__ import annotations

import json
import os
from pathlib import Path

import torch
from megatron.core.utils import unwrap_model
from torch.nn import Module

from mindspeed_tp import environment
from mindspeed_tp.backends import current_backend
from mindspeed_tp.errors import UnsupportedError


def require_agent() -> None:
    if environment.ELASTIC in os.environ and environment.FACTS_FILE not in os.environ:
        raise UnsupportedError(
            "--elastic works through torchrun, which has not started this rank. Launch the script "
            "with torchrun, or leave out --elastic."
        )


def tell_agent(chunks: list[Module]) -> None:
    """Writes what the agent cannot read from the flags, and needs for another layout."""
    if (file := os.environ.get(environment.FACTS_FILE)) and os.environ["LOCAL_RANK"] == "0":
        facts = {"vocabulary": getattr(unwrap_model(chunks[0]), "vocab_size", 0)}
        if not current_backend().is_host:
            facts["memory"] = torch.cuda.mem_get_info()[1]
        Path(file).write_text(json.dumps(facts))
