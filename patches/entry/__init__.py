"""Patches the entry points: a model's constructor, its forward pass, and pipeline schedules."""
