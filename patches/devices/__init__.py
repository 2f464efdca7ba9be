"""What Megatron needs on a device other than CUDA."""
