"""Patches `megatron.training`: its flags, its start-up and its checkpoints."""
