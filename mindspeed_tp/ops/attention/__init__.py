"""Masks, tiles, sinks and ALiBi, in the terms of the fused attention kernels."""
