"""Asks for the decision on a Megatron config, and applies it. It declares no patch."""
