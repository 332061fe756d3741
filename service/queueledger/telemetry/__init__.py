"""Traces, metrics and logs. Until `export.exporting` is entered, recording does nothing."""
