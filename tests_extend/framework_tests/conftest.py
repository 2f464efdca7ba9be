import os
from contextlib import suppress
from functools import cache
from unittest import mock

import psutil
import pytest

from mindspeed_tp.backends import current_backend
from mindspeed_tp.hf import hf_files
from tests_extend.harness import fork_server
from tests_extend.harness.ranks import close_pools


@pytest.fixture(scope="module", autouse=True)
def own_ranks(request):
    """Each framework patches Megatron for good, so its ranks come from a server of their own."""
    # verl compiles its entropy, which takes each rank on the CPU longer than all its steps.
    names = ("TRITON_INTERPRET", "TORCHDYNAMO_DISABLE") if current_backend().is_host else ()
    on_the_cpu = dict.fromkeys(names, "1")
    with mock.patch.dict(os.environ, on_the_cpu):
        fork_server.start(["pytest", *request.module.IMPORTED_ONCE])
    yield
    close_pools()
    fork_server.stop()


@pytest.fixture(autouse=True)
def few_threads():
    """The frameworks keep the groups of earlier jobs, and gloo polls for each of them."""
    yield
    with suppress(psutil.NoSuchProcess):
        if any(each.num_threads() > 250 for each in psutil.Process().children(recursive=True)):
            close_pools()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, by its kind."""
    from tests_extend.framework_tests.models import save_model

    return cache(lambda kind: save_model(kind, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def smollm2():
    try:
        return hf_files.locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except (ValueError, OSError) as error:
        pytest.skip(f"the hub cannot be reached: {error}")
