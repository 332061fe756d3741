"""Auditing: history, the ledger as it stood, archives, checks and rebuilds."""
