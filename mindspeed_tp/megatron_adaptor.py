"""Importing this module sets up the device and patches Megatron for uneven shards.

It may come before or after Megatron's own imports, but before the first model is built.
"""

import mindspeed_tp_patches

mindspeed_tp_patches.install()
