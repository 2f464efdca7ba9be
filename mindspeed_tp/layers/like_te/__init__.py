"""Layers with the parameters and arguments of Transformer Engine's (TE), for use without it."""
