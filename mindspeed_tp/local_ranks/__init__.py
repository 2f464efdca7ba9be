"""Ranks on this machine, for `demo`, `doctor`, the benchmarks and the tests."""
