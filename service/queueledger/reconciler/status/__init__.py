"""Writes status: counts from the watch, usage from the ledger."""
