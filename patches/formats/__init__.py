"""Marks per-rank state with its format on saving, and reads the marks on loading.

State in an older format is handed to `migration`.
"""
