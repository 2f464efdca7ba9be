import mindspeed_tp.local_ranks.preload  # noqa: F401
from tests_extend.harness import npu_names

npu_names.provide()
