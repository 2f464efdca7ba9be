"""A rank's part in `mindspeed-tp run --elastic`."""

from __future__ import annotations

import os
from pathlib import Path

from megatron.core.utils import unwrap_model
from torch.nn import Module

from mindspeed_tp import environment
from mindspeed_tp.errors import UnsupportedError


def require_agent() -> None:
    if environment.ELASTIC in os.environ and environment.FACTS_FILE not in os.environ:
        raise UnsupportedError(
            "--elastic works through torchrun, which has not started this rank. Launch the script "
            "with torchrun, or leave out --elastic."
        )


def tell_agent(chunks: list[Module]) -> None:
    """Writes the padded vocabulary, which another layout must keep and the flags do not give."""
    if (file := os.environ.get(environment.FACTS_FILE)) and os.environ["LOCAL_RANK"] == "0":
        Path(file).write_text(str(getattr(unwrap_model(chunks[0]), "vocab_size", 0)))
