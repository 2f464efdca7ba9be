"""Collectives over shards of different sizes, and their autograd pairs."""

from mindspeed_tp.collectives.sequence import sequence_length

__all__ = ["sequence_length"]
