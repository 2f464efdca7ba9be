"""Where frameworks that are built on Megatron take its shards to be equal."""
