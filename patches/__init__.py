"""Every change that mindspeed-tp makes to Megatron, in a folder for each kind of patch.

This folder is installed as `mindspeed_tp_patches`. Only `mindspeed_tp.megatron_adaptor` is public.
"""

from mindspeed_tp_patches.installation import install, stock_megatron, uninstall

__all__ = ["install", "stock_megatron", "uninstall"]
