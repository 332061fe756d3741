"""Builders and harnesses that the tests and the benchmarks share."""
