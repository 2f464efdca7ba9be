import mindspeed_tp.local_ranks.preload  # noqa: F401
from tests_extend.harness import forked_saves, npu_names, patch_calls

forked_saves.install()
npu_names.provide()
patch_calls.record()
