"""Tenant-owned queues and an exact, replayable usage ledger for Volcano clusters."""
