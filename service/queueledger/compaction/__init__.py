"""Keeping the database small, by itself in the service and for `queueledger compact`."""
