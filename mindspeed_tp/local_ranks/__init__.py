"""Starts ranks on the local machine, for `demo`, `doctor`, the benchmarks and the tests."""
