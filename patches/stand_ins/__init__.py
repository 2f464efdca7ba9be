"""Fallbacks for when Transformer Engine, Apex or Triton is not installed."""
