import mindspeed_tp.preload  # noqa: F401
from tests_extend import npu_names

npu_names.provide()
