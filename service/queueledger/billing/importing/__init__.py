"""Backfilling history from CSV, as events on the log."""
