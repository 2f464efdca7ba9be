"""Tensor parallelism for Megatron models whose sizes do not divide the group.

Importing this package patches nothing; `import mindspeed_tp.megatron_adaptor` does.
"""

from mindspeed_tp.errors import UnsupportedError

__version__ = "0.3.0"
__all__ = ["UnsupportedError", "__version__"]
