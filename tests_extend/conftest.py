import os
from pathlib import Path

import pytest
from hypothesis import settings

from mindspeed_tp.backends import current_backend
from tests_extend.harness.outcomes import Outcomes
from tests_extend.harness.ranks import close_pools
from tests_extend.harness.sampling import Sampling

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if file := os.environ.get("OUTCOMES_FILE"):
        config.pluginmanager.register(Outcomes(Path(file)))
    if file := os.environ.pop("EARLIER_OUTCOMES", None):
        config.pluginmanager.register(Sampling(Path(file)))


def pytest_sessionfinish():
    close_pools()


def pytest_runtest_setup(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    computes = "contract_tests" not in item.nodeid
    if computes and current_backend().device == "npu" and "torch.float64" in repr(parameters):
        pytest.skip("NPUs do not compute in float64")
