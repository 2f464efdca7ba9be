"""Stock's own faults, which show on even shards too."""
