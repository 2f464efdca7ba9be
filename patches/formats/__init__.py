"""Marks per-rank state with its format when it is saved, and reads those marks when it is loaded.

Only state in another format than today's leads on to `migration`.
"""
