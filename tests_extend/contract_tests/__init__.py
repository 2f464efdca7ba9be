"""Tests against the real torch_npu, and on fake CUDA tensors: `ci/run_cell contract`."""
