"""Auditing: objects' history, the ledger at an earlier time, archives and integrity checks."""
