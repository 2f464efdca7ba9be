"""Declares, finds, applies and takes back patches. It knows no particular one."""
