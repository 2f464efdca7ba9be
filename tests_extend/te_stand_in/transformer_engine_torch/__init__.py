"""A stand-in for Transformer Engine's compiled module: the kernels that the tests reach, in torch.

Each rejects what the real one is known to reject. Any other kernel raises when it is called.
"""

import enum

from .attention import *  # noqa: F403
from .cudnn import *  # noqa: F403
from .fp8 import *  # noqa: F403
from .norms import *  # noqa: F403
from .optimizers import *  # noqa: F403
from .overlap import *  # noqa: F403
from .products import *  # noqa: F403
from .router import *  # noqa: F403

FP8FwdTensors = enum.IntEnum(
    "FP8FwdTensors",
    [f"GEMM{n}_{role}" for n in "123" for role in ("INPUT", "WEIGHT", "OUTPUT")],
    start=0,
)
FP8BwdTensors = enum.IntEnum(
    "FP8BwdTensors", [f"GRAD_{role}{n}" for n in "123" for role in ("OUTPUT", "INPUT")], start=0
)
NVTERoutingMapFormat = enum.IntEnum("NVTERoutingMapFormat", "BYTEMAP BITMAP_U8", start=0)


class _Member(int):
    name = ""


class _AnyMembers(type):
    """For the enums whose values nothing here depends on. A member is made when it is named."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        member = _Member(len(vars(cls)))
        member.name = name
        setattr(cls, name, member)
        return member


def __getattr__(name):
    def absent(*args, **options):
        raise NotImplementedError(f"The stand-in has no {name}.")

    if name.startswith("_"):
        raise AttributeError(name)
    return globals().setdefault(name, _AnyMembers(name, (), {}) if name[0].isupper() else absent)


def get_cublasLt_version():
    return 130000


def get_cudnn_version():
    return 91500


def get_num_cublas_streams():
    return 1
