import os

from hypothesis import settings

from mindspeed_tp.backends import current_backend

# Child processes then agree with this one, and do not warn about falling back to the CPU.
os.environ["MINDSPEED_TP_DEVICE"] = current_backend().device
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

import tests_extend.preload  # noqa: F401
from tests_extend.ranks import close_pools

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionfinish():
    close_pools()
