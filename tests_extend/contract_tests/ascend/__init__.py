"""Beside the real torch_npu, whose driver is a stub. No kernel runs."""
