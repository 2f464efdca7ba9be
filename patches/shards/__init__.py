"""Uneven shards, with a file for each area of Megatron."""
