"""Device-specific fused kernels, each with a fallback in plain torch."""
