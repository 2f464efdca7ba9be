"""Patches the frameworks built on Megatron, where they assume equal shards.

The attributes that these patches add to a framework's objects start with `mindspeed_tp_`.
"""
