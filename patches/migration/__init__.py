"""Converts per-rank state that was saved with the local spec, or by layout version 1.

`formats` imports this package only when it meets such state.
"""
