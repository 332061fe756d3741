"""The collector: from the API server's watch streams to events on the log."""
