"""Subclasses of Transformer Engine's layers, for uneven shards. Importing them needs TE."""
