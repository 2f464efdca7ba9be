"""Attention with masks, windows, packed documents, sinks and ALiBi, on the fused kernels."""
