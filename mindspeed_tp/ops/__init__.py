"""Computation on shards, in plain torch. Nothing here imports Megatron."""
