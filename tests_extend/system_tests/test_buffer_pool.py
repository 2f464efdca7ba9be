"""The ranks' pools of shared buffers stay in step."""

import pytest
import torch
import torch.distributed as dist

from mindspeed_tp.collectives.strategies import STRATEGIES
from mindspeed_tp.layout import Split
from tests_extend.harness.ranks import run_on


def gather_after_a_disagreement():
    group, rank = dist.new_group(backend="gloo"), dist.get_rank()

    def gather(width):
        local = torch.full((1, width), float(rank), device="cpu")
        return STRATEGIES["shared_memory"].gather(local, Split((1, 1)), group).wait().tolist()

    for _ in range(3):
        gather(2)
    # Rank 0 takes a free buffer, and rank 1 has none that is large enough.
    with pytest.raises(ValueError, match="ranks disagree"):
        gather(4000 if rank else 2)
    return [gather(2) for _ in range(3)]


def test_a_program_can_go_on_after_the_ranks_disagreed():
    assert run_on(2, gather_after_a_disagreement) == [[[[0, 0], [1, 1]]] * 3] * 2
