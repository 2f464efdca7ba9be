"""Training with attention's work shared, whatever the price."""

from dataclasses import replace
from unittest.mock import patch

from mindspeed_tp.layers import attention
from tests_extend.harness.ranks import run_on
from tests_extend.harness.training import gathered, train_on_rank

SHARE = {"MINDSPEED_TP_SHARE": "1"}


def _on_rank(case, parallel):
    with patch.object(attention, "attend_together", wraps=attention.attend_together) as shared:
        run = train_on_rank(case, parallel)
    assert shared.called, "no work was shared"
    return run


def train_sharing(case, parallel):
    parallel = replace(parallel, environment=parallel.environment | SHARE)
    return gathered(run_on(parallel.world_size, _on_rank, case, parallel))
