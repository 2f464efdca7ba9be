"""Moves per-rank state into today's format: from the local spec's shape, or from layout version 1.

`formats` imports this package only when it meets such state.
"""

from mindspeed_tp_patches.migration.flat_buffers import moved_buffers, whole_buckets
from mindspeed_tp_patches.migration.names import weights_to_tes_shape
from mindspeed_tp_patches.migration.optimizers import StoredOrder
from mindspeed_tp_patches.migration.torch_optimizers import is_local_order
from mindspeed_tp_patches.migration.vocabulary import weights_to_todays_vocabulary

__all__ = [
    "StoredOrder",
    "is_local_order",
    "moved_buffers",
    "weights_to_tes_shape",
    "weights_to_todays_vocabulary",
    "whole_buckets",
]
