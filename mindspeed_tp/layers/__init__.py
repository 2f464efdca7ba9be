"""Tensor-parallel layers whose shards may differ in size."""

# This comes first: importing Megatron may run a deferred adaptor, which imports the other modules.
from mindspeed_tp.layers.config import ConfigWithExtras as ConfigWithExtras
from mindspeed_tp.layers.embedding import UnalignedVocabParallelEmbedding
from mindspeed_tp.layers.linear import UnalignedColumnParallelLinear, UnalignedRowParallelLinear
from mindspeed_tp.layers.loss import cross_entropy

__all__ = [
    "UnalignedColumnParallelLinear",
    "UnalignedRowParallelLinear",
    "UnalignedVocabParallelEmbedding",
    "cross_entropy",
]
