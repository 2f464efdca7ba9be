"""Patches that make Megatron's code work on uneven shards, with a file for each area."""
