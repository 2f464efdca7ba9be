"""Patches for the CPU and Ascend, and fused kernels in place of Megatron's functions."""
