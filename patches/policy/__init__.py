"""Reads a Megatron config for the decision, and holds the state of a model's pass."""
