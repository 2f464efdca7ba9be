"""Tensor-parallel layers whose shards may differ in size."""

# First, because it sets off a waiting adaptor, which in turn imports the modules below.
import megatron.core  # noqa: F401

from mindspeed_tp.layers.embedding import UnalignedVocabParallelEmbedding
from mindspeed_tp.layers.linear import UnalignedColumnParallelLinear, UnalignedRowParallelLinear
from mindspeed_tp.layers.loss import cross_entropy

__all__ = [
    "UnalignedColumnParallelLinear",
    "UnalignedRowParallelLinear",
    "UnalignedVocabParallelEmbedding",
    "cross_entropy",
]
