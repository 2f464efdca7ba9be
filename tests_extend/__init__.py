import mindspeed_tp.local_ranks.preload  # noqa: F401
from tests_extend.harness import npu_names, patch_calls

npu_names.provide()
patch_calls.record()
