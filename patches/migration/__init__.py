"""Loads what was saved when TE's spec gave the parameters of the local spec, as it did in 0.1.0."""
