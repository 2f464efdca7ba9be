"""Off Ascend, lets tests written for MindSpeed `import torch_npu` and call `.npu()`."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace

import torch

from mindspeed_tp.backends import current_backend


def _to_the_device(self, *args, **kwargs):
    return self.cuda(*args, **kwargs)


def provide():
    if current_backend().device != "npu" and "torch_npu" not in sys.modules:
        sys.modules["torch_npu"] = stand_in = module_from_spec(ModuleSpec("torch_npu", None))
        stand_in.npu = SimpleNamespace(is_available=lambda: False)
        torch.Tensor.npu = torch.nn.Module.npu = _to_the_device
