"""Checks that stop a job which would hang or go wrong. None changes a result."""
