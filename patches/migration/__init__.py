"""Loads per-rank state that earlier releases saved: in the local spec's shape, or in layout 1."""
