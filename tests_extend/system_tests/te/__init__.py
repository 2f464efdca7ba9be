"""Beside the real Transformer Engine (TE). The oracle is stock Megatron with TE on one rank."""

import pytest

from mindspeed_tp.backends.libraries import has_te

MARKS = [
    pytest.mark.te,
    pytest.mark.by_version,  # Each Megatron version comes with another TE.
    pytest.mark.skipif(not has_te(), reason="needs Transformer Engine"),
]
