"""Counts, allocation and usage, from the ledger into the cluster."""
