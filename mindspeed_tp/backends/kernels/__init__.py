"""The kernels whose best form depends on the device. Each has a plain path beside it."""
