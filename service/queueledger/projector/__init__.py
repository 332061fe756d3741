"""The projector: from the log to the ledger, each event exactly once."""
