"""Answers `queues`, `pending` and `why` from the ledger."""
