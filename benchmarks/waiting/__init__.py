"""Compares `pending` and `why` with the real scheduler. See docs/reference/waiting-accuracy.md."""
